study: rag/rerank
arms:
  never: {reranking: never}
  always: {reranking: always}
  chosen: {reranking: chosen}
  best_fixed: {method: best_fixed}
seeds: [0, 1, 2]
