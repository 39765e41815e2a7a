# Overlay: DAPO, with clip-higher, dynamic sampling and a soft penalty on overlong responses.
model:
  rollout:
    dynamic_sampling: correctness
  shaping:
    source_range: [0, 1]
    target_range: [-1, 1]
    overlong_penalty: 1.0
    overlong_buffer: 0.2
    truncated_factor: null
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
    aggregation: token
    clip_low: 0.2
    clip_high: 0.28
    dual_clip: null
    force_on_policy: false
    kl_coefficient: 0
    mask_truncated: false  # the penalty takes the place of overlong filtering
