# Overlay: Dr. GRPO, which divides by neither the rewards' deviation nor a response's length.
model:
  advantage:
    estimator: grpo
    leave_one_out: false
    normalize_by_std: false
    subtract_group_mean: true
    kl_in_reward: false
    lower_bound: null
    upper_bound: null
  loss:
    surrogate: ppo
    ratio_level: token
    aggregation: constant
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0
