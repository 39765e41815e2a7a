# Overlay: REINFORCE++ with the group's mean as a baseline, and KL in the loss.
model:
  advantage:
    estimator: reinforce_plus_plus
    leave_one_out: false
    normalize_by_std: true
    subtract_group_mean: true
    kl_in_reward: false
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
    kl_estimator: k3  # with its weight, this has the gradient of the paper's unweighted k2
