quick:
  dataset: builtin
  sample: 130
  eval_episodes: 70
  max_prompt_tokens: 192  # the built-in sentences are a third the length of HotpotQA's
  total_timesteps: 5000
  eval_freq: 250
full:
  dataset: hotpotqa
  sample: 5000
  eval_episodes: 1000
  curve_episodes: 200
  total_timesteps: 20000
  eval_freq: 500
