study: rag/model_size
arms:
  small: {reader: google/flan-t5-small}
  base:  # the default costs, times how much longer benchmarks/rag_cost_model.py found it to take
    reader: google/flan-t5-base
    cost_per_prompt_token: 0.0039
    cost_per_new_token: 0.095
grid:
  method: [best_fixed, ppo]
seeds: [0, 1, 2]
