study: stag_hunt/world_model
settings:
  method: world_model
  wm_window: 10  # every K trains on the same windows
  wm_batch_size: 64
  wm_episodes: 8000
  eval_episodes: 2000
arms:
  k1: {wm_k: 1}
  k5: {wm_k: 5}
  k10: {wm_k: 10}
grid:
  wm_batches: [150, 500]  # half-trained and trained
seeds:
  quick: [0, 1, 2]
  full: [0, 1, 2, 3, 4]
