# Does a policy choose better evidence if it also sees the reranker's score for each paragraph?
study: rag/evidence
arms:
  best_fixed: {method: best_fixed}
  ppo: {method: ppo}
  ppo_cross_encoder: {method: ppo, pair_features: cross_encoder}
  supervised_cross_encoder: {method: supervised, pair_features: cross_encoder}
claims:
  - metric: f1
    arm: ppo_cross_encoder
    against: ppo
    margin: 0.02
    reason: Two more right answers in a hundred raise F1 by this much.
  - metric: f1
    arm: ppo_cross_encoder
    against: best_fixed
    margin: 0.02
    reason: Two more right answers in a hundred raise F1 by this much.
about:
  labels:
    best_fixed: the fitted rule
    ppo: the learned policy
    ppo_cross_encoder: the policy that sees the reranker's scores
    supervised_cross_encoder: the network that sees them, trained on gold titles
  meanings:
    best_fixed: It scores each pair by its overlap with the question, and by a link between the two.
    ppo: PPO picks a pair of paragraphs, and learns only from the reward for the answer.
  source: We know of no published figure for this experiment.
