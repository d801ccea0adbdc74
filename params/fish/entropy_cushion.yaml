study: fish/entropy_cushion
settings:
  quick:
    <<: &v12
      arena: v12
      curriculum: "15:6,20:9,25:4,25:5"
      divergence_reward_coef: 0.22
      density_penalty_phase_targets: "0,0,0.04,0.08"
      density_penalty_ramp_phases: "3,4"
      density_penalty_phase_plateaus: "0,0,2,0"
      ent_coef: 0.02
      entropy_coef_schedule: "16-24:0.03"
      multi_eval_interval: 0
      video_num_fish: 0
    num_envs: 32
    n_steps: 128
    n_epochs: 3
  full: *v12
arms:
  v11: {density_penalty_phase_plateaus: "", entropy_coef_schedule: ""}
  v12: {}
  long_plateaus: {density_penalty_phase_plateaus: "0,0,4,2"}  # ends 0.04, 0.06, 0.08
  entropy_taper: {entropy_coef_schedule: "16-20:0.03,21-24:0.02"}
  entropy_tied: {entropy_coef_schedule: "", entropy_per_density_penalty: 0.125}  # 0.03 at 0.08
  ramp_boost: {ramp_boost_speed: 0.8}
  hold: {method: hold}
  random: {method: random}
  brake: {method: brake}
  flee: {method: flee}
grid:
  quick: {control: [per_fish]}
  full: {control: [shared, per_fish]}
seeds: [0, 1, 2]
