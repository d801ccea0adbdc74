# Both controls simulate as many steps, and learn from as many transitions.
study: fish/control
settings:
  quick: {n_steps: 128, n_epochs: 4, multi_eval_interval: 0, video_num_fish: 0}
  full: {multi_eval_interval: 0, video_num_fish: 0}
arms:
  shared: {control: shared}
  per_fish: {control: per_fish}
  hold: {method: hold}
  random: {method: random}
  brake: {method: brake}
  flee: {method: flee}
grid:
  arena: [v12, v28]
  reward: [original, survival]
seeds: [0, 1, 2]
