study: rag/model_size
arms:
  small: {reader: google/flan-t5-small}
  base: {reader: google/flan-t5-base}
grid:
  method: [best_fixed, ppo]
seeds: [0, 1, 2]
