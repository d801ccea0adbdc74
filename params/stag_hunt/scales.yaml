quick:
  total_timesteps: 400000
  adapt_timesteps: 400000
  eval_episodes: 4000
full:
  total_timesteps: 1000000  # the study ran 2,250,000, to reach a plateau that comes far sooner here
  adapt_timesteps: 600000
  eval_episodes: 10000
