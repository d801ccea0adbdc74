study: rv_filter/webshop
settings: {task: webshop}
arms:
  nofilter: {rollout_filter_value: 1.0}
  filter: {rollout_filter_value: 0.9}
seeds:
  quick: [0, 1, 2]
  full: [0]
