study: stag_hunt/adaptation
arms:
  nogoal: {agent: nogoal}
  goal16: {agent: goal, subgoal_dim: 16}
  goal8: {agent: goal, subgoal_dim: 8}
grid:
  opponents: [ns, nh, random]
seeds:
  quick: [0, 1, 2]
  full: [0, 1, 2, 3, 4]
