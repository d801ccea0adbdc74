study: rv_filter/algorithms
arms:
  nofilter: {rollout_filter_value: 1.0}
  filter: {rollout_filter_value: 0.9}
grid:
  quick:
    algorithm: [ppo, dapo, grpo, drgrpo]
  full:
    algorithm: [ppo, dapo, grpo, drgrpo]
    task: [sokoban, frozenlake, metamathqa, countdown]
seeds:
  quick: [0, 1, 2, 3, 4]
  full: [0]
