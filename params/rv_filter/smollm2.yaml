# This trains a real model with LoRA on a CPU, on a short task.
study: rv_filter/main
scale: quick
settings:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  device: cpu
  task: largest
  total_training_steps: 40
  env_groups: 4
  group_size: 8
  ppo_mini_batch_size: 32
  learning_rate: 0.0002
  entropy_coeff: 0.0
  val_problems: 200
  val_freq: 40
  collapse_freq: 10
arms: [filter]
seeds: [0, 1, 2]
claims:
  - metric: success
    arm: filter
    against: blind_success
    margin: 0.05
    reason: A gain under five points is within the sampling error of one run on 200 problems.
