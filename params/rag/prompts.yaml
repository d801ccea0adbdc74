study: rag/prompts
arms:
  strict: {prompt: strict}
  loose: {prompt: loose}
grid:
  method: [best_fixed, ppo]
seeds: [0, 1, 2]
