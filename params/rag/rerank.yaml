study: rag/rerank
arms:
  rerank_off: {reranking: never}
  rerank_on: {reranking: always}
  chosen: {reranking: chosen}
  best_fixed: {method: best_fixed}
seeds: [0, 1, 2]
