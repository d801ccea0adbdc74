# These runs are long enough for a tiny model to learn Sokoban, where the filter drops most groups.
study: rv_filter/main
scale: quick
settings:
  task: sokoban
  total_training_steps: 300
  val_freq: 30
  ppo_mini_batch_size: 32
seeds: [0, 1, 2, 3, 4]
