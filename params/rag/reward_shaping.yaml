study: rag/reward_shaping
arms:
  A: {reward_mode: A}
  B: {reward_mode: B}
  C: {reward_mode: C}
  own: {em_weight: 0.0, f1_weight: 1.0, latency_weight: 0.5}  # Put your own weights here.
  best_fixed: {method: best_fixed}
claims:
  - metric: f1
    arm: C
    against: A
    margin: 0.02
    reason: Two more right answers in a hundred raise F1 by this much.
  - metric: latency
    arm: own
    against: A
    margin: 0.1
    reason: A tenth of a second is about the shortest delay that a person notices.
seeds:
  quick: [0, 1, 2]  # Its questions are too few for more seeds to decide anything.
  colab: auto
  full: auto
max_seeds: 20
about:
  labels:
    A: the reward led by exact match
    B: the reward led by F1
    C: the reward of F1 alone
    own: the reward with your own weights
    best_fixed: the best fixed setting
  meanings:
    A: It is EM + 0.5 F1 − 0.05 latency.
    B: It is 0.5 EM + F1 − 0.05 latency.
    best_fixed: It always takes the action that did best on the training questions.
  source: We know of no published figure for this experiment.
