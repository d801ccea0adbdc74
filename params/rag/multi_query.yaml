study: rag/multi_query
arms:
  one_query: {multi_query: false}
  multi_query: {multi_query: true}
grid:
  method: [best_fixed, ppo]
seeds: [0, 1, 2]
