# A real model on a CPU, on a task where the filter has groups to drop.
study: rv_filter/main
scale: quick
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  task: mixed
  total_training_steps: 20
  group_size: 8
  ppo_mini_batch_size: 32
  learning_rate: 0.0002
  val_problems: 256
  val_freq: 20
  collapse_freq: 10
  rollout_filter_mode: linear  # This is the paper's own rule. Softmax would drop almost nothing.
  rollout_filter_score: variance
  rollout_filter_epsilon: 0.0
seeds: [0, 1, 2]
