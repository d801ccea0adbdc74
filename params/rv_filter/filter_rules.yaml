study: rv_filter/filter_rules
settings: {task: sokoban}
arms:
  nofilter: {rollout_filter_value: 1.0}
  softmax: {}
  linear: {rollout_filter_mode: linear}
  variance: {rollout_filter_mode: linear, rollout_filter_score: variance, rollout_filter_epsilon: 0.0}
  random: {rollout_filter_at_random: true}  # as many groups as softmax keeps
grid:
  quick:
    filter_loss_scaling: [sqrt, none]
  full:
    filter_loss_scaling: [sqrt, linear, none]
seeds:
  quick: [0, 1, 2]
  full: [0]
