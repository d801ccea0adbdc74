study: stag_hunt/zero_shot
settings:
  opponents: mix
arms:
  nogoal: {agent: nogoal}
  goal16: {agent: goal, subgoal_dim: 16}
seeds:
  quick: [0, 1, 2]
  full: [0, 1, 2, 3, 4]
