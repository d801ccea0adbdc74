# Checks the stored outcomes against the real pipeline, and fits the cost model on this hardware.
# Use --jobs 1: latency is clocked, so runs side by side would slow one another.
study: rag/main
name: live
arms:
  stored: {method: random}
  live: {method: random, live: true}
seeds: [0]
