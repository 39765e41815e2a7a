# Overlay: CISPO, which clips each token's weight and so keeps its gradient.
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
    surrogate: cispo
    ratio_level: token
    aggregation: token
    clip_low: 1.0  # no lower bound
    clip_high: 4.0
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0
