# A first run on real questions: 1,000 to train on, and 200 dev questions held out.
# For a file of your own, add --set dataset=FILE.
study: rag/main
scale: full
settings:
  sample: 1000
  eval_episodes: 200
