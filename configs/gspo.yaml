# Overlay: GSPO, with one tightly clipped probability ratio per rollout.
model:
  advantage:
    estimator: grpo
    leave_one_out: false
    normalize_by_std: true
    subtract_group_mean: true
    kl_in_reward: false
    lower_bound: null
    upper_bound: null
  loss:
    surrogate: ppo
    ratio_level: sequence
    aggregation: sequence
    clip_low: 3.0e-4
    clip_high: 4.0e-4
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0
