study: rv_filter/main
settings:
  # With one update a step, the seeds differ less, so fewer are needed. It was chosen on other seeds.
  quick: {ppo_mini_batch_size: 128}
  full: {}
arms:
  nofilter: {rollout_filter_value: 1.0}
  filter: {rollout_filter_value: 0.9}
seeds:
  quick: auto
  full: [0]
max_seeds: 15
claims:
  - metric: success
    arm: filter
    against: nofilter
    margin: 0.05
    reason: A gain under five points is within the sampling error of one run on 512 problems.
about:
  labels:
    nofilter: training on every group
    filter: filtered training
  meanings:
    nofilter: A group is the episodes that are played on one problem.
    filter: It keeps only the groups whose rewards vary most.
  source: >-
    The source is Table 4 of RAGEN-2 (arXiv 2604.06268), which gives the best of all validations
    and no error bars. It trains all the weights of pretrained models for up to 400 steps, so only
    the full scale is comparable. These are its figures for PPO on Qwen2.5-3B.
  published:
    - {metric: peak_success, arm: nofilter, value: "0.129 on Sokoban, 0.670 on FrozenLake"}
    - {metric: peak_success, arm: filter, value: "0.289 on Sokoban, 0.779 on FrozenLake"}
