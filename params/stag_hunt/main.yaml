study: stag_hunt/main
arms:
  nogoal: {agent: nogoal}
  goal16: {agent: goal, subgoal_dim: 16}
  goal8: {agent: goal, subgoal_dim: 8}
seeds:
  quick: [0, 1, 2]
  full: [0, 1, 2, 3, 4]
