study: stag_hunt/imagination
settings:
  agent: goal_wm
  shared_network: true  # about a third of the steps, and so of the time
  batch_size: 1024
  total_timesteps: 180000
  eval_episodes: 4000
arms:
  real_only: {real_ratio: 1.0}
  replayed: {replay_from: 14000}  # about when the world model is first trusted
  one_step: {wm_k: 1}
  k_step: {wm_k: 5}
grid:
  quick: {real_ratio: [0.5]}
  full: {real_ratio: [0.5, 0.2]}
seeds:
  quick: [0, 1, 2]
  full: [0, 1, 2, 3, 4]
