# Our rule was the best of seven that were tried on seeds 100 to 102, with `tuning_split`.
# It keeps more groups than the paper's, so it gets fewer steps, for an equal time.
study: rv_filter/main
scale: quick
settings:
  task: sokoban
  ppo_mini_batch_size: 32
  val_freq: 50
  collapse_freq: 0
  early_stopping: false
arms:
  paper:
    rollout_filter_mode: linear
    rollout_filter_score: variance
    rollout_filter_epsilon: 0.0
    total_training_steps: 100
  ours:
    rollout_filter_strategy: min_p
    rollout_filter_value: 0.2
    filter_loss_scaling: none
    total_training_steps: 95
claims:
  - metric: success
    arm: ours
    against: paper
    margin: 0.05
    reason: A gain under five points is within the sampling error of one run on 512 problems.
seeds: auto
max_seeds: 10
about:
  labels:
    paper: the paper's rule
    ours: our rule
  meanings:
    paper: It keeps the groups that hold 0.9 of the reward variance, and scales down their advantages.
    ours: It keeps each group whose deviation is at least a fifth of the largest, at full strength.
