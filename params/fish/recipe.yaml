# The settings are the original's recipe. Each of the next six arms swaps in one factor of ours,
# which is the quick recipe of fish/main. Each arm ours_FACTOR leaves that one factor out again.
study: fish/recipe
settings:
  full: &original
    control: shared
    policy_hidden_sizes: "384,384"
    policy_activation: tanh
    policy_inputs: raw
    learning_rate: 0.0003
    learning_rate_schedule: original
    gamma: 0.99
    gae_lambda: 0.95
    reward_scale: 1.0
    n_epochs: 10
    max_transitions_per_iteration: 65536  # Under shared control, that is all of them.
    density_penalty_phase_targets: "0,0,0.04,0.08"
    density_penalty_ramp_phases: "3,4"
    entropy_coef_schedule: "16-24:0.03"
    multi_eval_interval: 0
    video_num_fish: 0
  quick: &short  # It keeps the original's learner, and takes a sixteenth of its steps.
    <<: *original
    num_envs: 32
    n_steps: 128
    max_transitions_per_iteration: 4096
    eval_multi_episodes: 48
  colab: *short
arms:
  original: {}
  original_control: &control {control: per_fish}
  original_reward: &reward
    <<: &no_density {density_penalty_phase_targets: "", density_penalty_ramp_phases: ""}
    reward: survival
    reward_scale: 0.02
  original_inputs: &inputs {neighbor_features: false, policy_inputs: egocentric}
  original_network: &network {policy_hidden_sizes: "16,16", policy_activation: relu}
  original_step_size: &step_size {learning_rate: 0.02, learning_rate_schedule: linear}
  original_schedule: &schedule
    <<: *no_density
    curriculum: "16:48"
    num_envs: 64
    n_steps: 64
    stagger_arenas: true
    n_epochs: 1
    max_transitions_per_iteration: 65536
    batch_size: 4096
    gamma: 0.975
    gae_lambda: 0.95
    ent_coef: 0.02
    entropy_coef_schedule: ""
    final_policy: best_probe
    multi_eval_interval: 4
    multi_eval_probe_episodes: 48
    multi_eval_probe_fish: 16
  original_sampled: &sampled {eval_actions: sampled}
  ours: &ours {<<: [*control, *reward, *inputs, *network, *step_size, *schedule]}
  ours_control: {<<: [*reward, *inputs, *network, *step_size, *schedule]}
  ours_reward: {<<: [*control, *inputs, *network, *step_size, *schedule]}
  ours_inputs: {<<: [*control, *reward, *network, *step_size, *schedule]}
  ours_network: {<<: [*control, *reward, *inputs, *step_size, *schedule]}
  ours_step_size: {<<: [*control, *reward, *inputs, *network, *schedule]}
  ours_schedule: {<<: [*control, *reward, *inputs, *network, *step_size]}
  ours_sampled: {<<: [*ours, *sampled]}
  hold: {method: hold}
  flee: {method: flee}
claims:
  - &helps
    metric: avg_final_survival
    arm: original_control
    against: original
    margin: 0.05
    reason: Five points of survival are a quarter of what the flee rule gains over doing nothing.
  - {<<: *helps, arm: original_reward}
  - {<<: *helps, arm: original_inputs}
  - {<<: *helps, arm: original_network}
  - {<<: *helps, arm: original_step_size}
  - {<<: *helps, arm: original_schedule}
  - {<<: *helps, arm: original_sampled}
seeds: auto
max_seeds:
  quick: 15
  colab: 10
  full: 15
about:
  labels:
    original: the original's recipe
    original_control: the original with per-fish control
    original_reward: the original with our reward
    original_inputs: the original with our inputs
    original_network: the original with our network
    original_step_size: the original with our step size
    original_schedule: the original with our schedule
    original_sampled: the original with sampled actions
    ours: our recipe
    ours_control: ours with shared control
    ours_reward: ours with the original's reward
    ours_inputs: ours with the original's inputs
    ours_network: ours with the original's network
    ours_step_size: ours with the original's step size
    ours_schedule: ours with the original's schedule
    ours_sampled: ours with sampled actions
    hold: doing nothing
    flee: the flee rule
  meanings:
    original: One fish's action steers the whole school, and each fish is scored by its likeliest action.
    original_control: "Each fish acts on its own observation, and learns from its own reward."
    original_reward: "It pays only for living, scaled by 0.02, with no penalty for crowding."
    original_inputs: "They leave out the neighbours, and add features along the fish's own heading."
    original_network: "It has two ReLU layers of 16, in place of two tanh layers of 384."
    original_step_size: "It falls in a line from 0.02, where the original starts at 0.0003."
    original_schedule: "It is all the rest: many short rollouts of small schools, one epoch each, a shorter horizon, and keeping the best probe's policy."
    original_sampled: When it is scored, each fish draws its action as it does in training.
    flee: It is a script that swims away from the predator's coming path.
  source: >-
    The source is the original fish study. Each of its figures is one unseeded run under shared
    control, with layers of 384, scored on 8 to 24 episodes.
  published:
    - {metric: avg_final_survival, arm: original, value: "0.53 and 0.43 in v28's arena"}
