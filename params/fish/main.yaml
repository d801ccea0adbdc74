# This is our best recipe. It was tuned on other seeds and held-out episodes than it reports.
# For v12's arena and its 25 fish, add --set arena=v12.
study: fish/main
settings:
  full: &recipe
    reward: survival
    neighbor_features: false  # Fish never collide, so neighbours say little about the predator.
    num_envs: 128
    n_steps: 64
    stagger_arenas: true
    policy_hidden_sizes: "64,64"
    policy_activation: relu
    policy_inputs: egocentric
    learning_rate: 0.003
    learning_rate_schedule: linear
    gamma: 0.985
    gae_lambda: 0.9
    reward_scale: 0.02
    n_epochs: 1
    max_transitions_per_iteration: 65536
    ent_coef: 0.03
    curriculum: "16:160"  # Small schools meet more predators for the same work.
    final_policy: best_probe
    multi_eval_interval: 10
    multi_eval_probe_episodes: 24
    eval_multi_episodes: 300
    video_num_fish: 96
  colab: *recipe  # The whole of it fits the hour.
  quick:
    <<: *recipe
    num_envs: 64
    policy_hidden_sizes: "16,16"
    learning_rate: 0.02
    batch_size: 4096  # The update's cost is mostly overhead for each minibatch.
    gamma: 0.975
    gae_lambda: 0.95
    ent_coef: 0.02
    curriculum: "16:48"
    multi_eval_interval: 4
    multi_eval_probe_episodes: 48
    multi_eval_probe_fish: 16
    eval_multi_episodes: 200
    video_pixels: 400
    video_stride: 2
arms:
  hold: {method: hold}
  random: {method: random}
  brake: {method: brake}
  flee: {method: flee}
  ppo: {method: ppo}
claims:
  - metric: avg_final_survival
    arm: ppo
    against: flee
    margin: 0.01
    reason: One point of survival is about one fish of a school of 96.
seeds: auto
about:
  labels:
    hold: doing nothing
    random: acting at random
    brake: always braking
    flee: the flee rule
    ppo: the learned policy
  meanings:
    flee: It is a script that swims away from the predator's coming path.
    ppo: All fish share one policy, trained by PPO with our best recipe.
  source: >-
    The source is the original fish study. Each of its figures is one unseeded run under shared
    control, with layers of 384, scored on 8 to 24 episodes.
  published:
    - {metric: avg_final_survival, arm: ppo, value: "0.53 in v28's arena, 0.86 in v12's"}
