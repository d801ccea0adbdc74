study: rv_filter/model_types
arms:
  nofilter: {rollout_filter_value: 1.0}
  filter: {rollout_filter_value: 0.9}
grid:
  quick:
    model: [tiny-qwen2-48, tiny-llama-48]
  full:
    model: [Qwen/Qwen2.5-3B-Instruct, meta-llama/Llama-3.2-3B-Instruct]
    task: [sokoban, frozenlake, metamathqa, countdown]
seeds:
  quick: [0, 1, 2]
  full: [0]
