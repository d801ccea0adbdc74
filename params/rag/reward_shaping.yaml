study: rag/reward_shaping
arms:
  A: {reward_mode: A}
  B: {reward_mode: B}
  C: {reward_mode: C}
  own: {em_weight: 0.0, f1_weight: 1.0, latency_weight: 0.5}  # an impatient user; put yours here
  best_fixed: {method: best_fixed}
seeds: [0, 1, 2]
