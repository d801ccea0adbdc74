quick:
  model: tiny-qwen2-48
  task: frozenlake
  algorithm: grpo
  total_training_steps: 80
  countdown_data: builtin
  math_data: builtin
  webshop_data: builtin
full:
  model: Qwen/Qwen2.5-3B
  task: sokoban
  algorithm: ppo
  total_training_steps: 400
