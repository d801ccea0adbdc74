study: rag/rerank
arms:
  rerank_off: {reranking: never}
  rerank_on: {reranking: always}
  chosen: {reranking: chosen}
  best_fixed: {method: best_fixed}
claims:
  - metric: reward
    arm: rerank_on
    against: rerank_off
    margin: 0.03
    reason: Two more right answers in a hundred, at 1.5 each, are worth this much reward.
  - metric: reward
    arm: chosen
    against: rerank_off
    margin: 0.03
    reason: Two more right answers in a hundred, at 1.5 each, are worth this much reward.
seeds:
  quick: [0, 1, 2]  # Its questions are too few for more seeds to decide anything.
  colab: auto
  full: auto
max_seeds: 20
about:
  labels:
    rerank_off: never reranking
    rerank_on: always reranking
    chosen: reranking when the policy chooses
    best_fixed: the best fixed setting
  meanings:
    best_fixed: It always takes the action that did best on the training questions.
  source: We know of no published figure for this experiment.
