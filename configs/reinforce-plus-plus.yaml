# Overlay: REINFORCE++, with KL in the reward and advantages whitened over the step.
model:
  advantage:
    estimator: reinforce_plus_plus
    leave_one_out: false
    normalize_by_std: true
    subtract_group_mean: false
    kl_in_reward: true
    lower_bound: null
    upper_bound: null
  loss:
    surrogate: ppo
    ratio_level: token
    aggregation: token
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0.01
    kl_estimator: k1
