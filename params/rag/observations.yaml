study: rag/observations
settings:
  observation: selected  # on validation questions, among observation_candidates
arms:
  best_fixed: {method: best_fixed}
  ppo: {method: ppo}
  router: {method: router}
seeds: [0, 1, 2]
