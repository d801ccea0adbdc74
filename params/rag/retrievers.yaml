study: rag/retrievers
settings:  # one plain action, so that only the retriever differs
  method: fixed
  top_k: 10
  temperature: 0.0
  reranker: null
  answers_per_temperature: 1
arms:  # rank_bm25 is a further retriever
  bm25: {retriever: bm25}
  dense: {retriever: dense}
  hybrid: {retriever: hybrid}
grid:
  passages: [sentences, paragraphs]
seeds: [0, 1, 2]
