study: rag/main
arms:
  fixed: {method: fixed}  # top_k 20, temperature 0.7, no reranking
  random: {method: random}
  best_fixed: {method: best_fixed}
  ppo: {method: ppo}
seeds: [0, 1, 2]
