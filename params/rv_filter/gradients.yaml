study: rv_filter/gradients
settings:
  quick: &measured
    rollout_filter_value: 1.0
    measure_gradients: true
    gradient_steps: [20, 40]
    total_training_steps: 60
    val_freq: 20
    early_stopping: false
  colab: {<<: *measured, total_training_steps: 20, gradient_steps: [], val_freq: 20, gradient_groups: 48}
  full: {<<: *measured, total_training_steps: 150, gradient_steps: [0, 50, 100], val_freq: 50}
arms:
  drgrpo: {algorithm: drgrpo}
  grpo: {algorithm: grpo}
  ppo: {algorithm: ppo}
metrics:
  task_high: &norm
    log: gradients
    column: task_relative
    window: {bucket: 6}
    better: neither
    label: Task gradient, most variance
    meaning: The task gradient's norm in the sixth of the groups whose rewards vary most, over its mean in all six.
    digits: 2
  task_low:
    <<: *norm
    window: {bucket: 1}
    label: Task gradient, least variance
    meaning: The task gradient's norm in the sixth of the groups whose rewards vary least, over its mean in all six.
  entropy_high:
    <<: *norm
    column: entropy_relative
    label: Entropy gradient, most variance
    meaning: The entropy gradient's norm in the sixth of the groups whose rewards vary most, over its mean in all six.
  entropy_low:
    <<: *norm
    column: entropy_relative
    window: {bucket: 1}
    label: Entropy gradient, least variance
    meaning: The entropy gradient's norm in the sixth of the groups whose rewards vary least, over its mean in all six.
claims:
  - &rises
    metric: task_high
    arm: drgrpo
    against: task_low
    margin: 0.5
    reason: A norm that changes by under half of its mean is flat enough for no filter to exploit.
  - {<<: *rises, arm: ppo}
  - {<<: *rises, metric: entropy_high, against: entropy_low}
seeds:
  quick: auto
  full: [0]
max_seeds: 15
about:
  labels:
    drgrpo: Dr. GRPO
    grpo: GRPO
    ppo: PPO
  meanings:
    drgrpo: An episode's advantage is its reward less its group's mean.
    grpo: It also divides by the group's deviation, which can hide how much the rewards vary.
    ppo: Its advantages come from a critic, so a group of equal rewards still has a gradient.
  source: >-
    The source is RAGEN-2 (arXiv 2604.06268). It argues that the task gradient grows with a group's
    reward variance, while the regularisers' gradients stay flat.
