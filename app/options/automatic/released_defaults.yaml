# The options of Omni 0.1.0, with the defaults that they had. Default run folders are named from this list.
# Never edit it, not even when an option is added or a default changes: every run would move to another folder.
# lightning.pytorch==2.6.6
seed_everything: 42
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: null
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: 10
  check_val_every_n_epoch: null
  num_sanity_val_steps: -1
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: false
  use_distributed_sampler: false
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: null
  enable_autolog_hparams: true
  model_registry: null
model:
  name_or_path: null
  engine: auto
  policy:
    context_length: 4096
    train_vision: false
    train_audio: false
    freeze_router: false
    activation_checkpointing: false
    share_prompts: auto
    fused_attention: true
    grouped_experts: true
    micro_batch_tokens: 4096
    head_chunk_tokens: 1024
    feature_cache_mib: 2048
    video_frames: 32
    processor_kwargs: {}
    chat_template_kwargs: {}
    trust_remote_code: false
  lora:
    rank: 0
    alpha: 32.0
    targets: null
  sharding:
    expert_parallel_size: 1
    cpu_offload: false
  rollout:
    group_size: 8
    max_new_tokens: 1024
    temperature: 1.0
    top_p: 1.0
    val_temperature: null
    dynamic_sampling: null
    max_draws: 10
    routing_replay: null
    max_age: 0
  vllm:
    tensor_parallel_size: 1
    gpu_memory_utilization: 0.5
    enforce_eager: true
    prefix_caching: true
    engine_kwargs: {}
  server:
    urls:
    - http://127.0.0.1:8000
    nodes: 0
    weight_transfer: auto
    in_flight_updates: false
    start_timeout: 1200
    request_timeout: 3600
  shaping:
    source_range:
    - 0.0
    - 1.0
    target_range: null
    overlong_penalty: 0.0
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
    clip_low: 0.2
    clip_high: 0.2
    dual_clip: null
    ratio_level: token
    aggregation: token
    force_on_policy: false
    kl_coefficient: 0.0
    kl_estimator: k3
    kl_input_clamp: 20.0
    kl_output_clamp: 10.0
    kl_on_policy_weighting: false
    importance_correction: false
    truncation: null
    truncation_min: null
    truncation_max: null
    mask_truncated: false
    sequence_error_threshold: null
  optimizer:
    learning_rate: 1.0e-06
    betas:
    - 0.9
    - 0.999
    eps: 1.0e-08
    weight_decay: 0.0
    max_grad_norm: 1.0
    rollouts_per_update: null
    warmup_steps: 0
    warmup_start_factor: 0.1
    schedule: constant
    final_learning_rate: 0.0
  guard:
    max_prob_error: 1.25
    patience: 3
data:
  train: builtin:colors
  val: null
  prompts_per_step: 8
  prompt_template: null
  rewards: null
  val_fraction: 0.05
  max_val_prompts: 256
  max_bad_fraction: 0.05
  shuffle: true
  media_roots: null
  allow_media_urls: false
method: grpo
checkpoint:
  every_n_steps: 10
  keep: 2
  monitor: null
  mode: max
  weights_only: false
  must_save_by: null
log:
  train_groups: 4
  val_groups: 32
  preview_mib: 256
hardware:
  gpus: 0
  gpu_memory_gb: 0
acceptance: []
format_version: 1
