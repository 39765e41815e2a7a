# Overlay: GRPO as first published, with a mean per rollout and a KL term.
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
    ratio_level: token
    aggregation: sequence
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0.04
    kl_estimator: k3
