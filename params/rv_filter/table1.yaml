study: rv_filter/table1
include: [rv_filter/algorithms, rv_filter/model_sizes, rv_filter/model_types]
