# Nemotron-3-Nano-Omni on MMPR-Tiny, with a tool that zooms into the images, for 16 GPUs of 80 GB.
# The algorithm is that of mmpr.yaml. Only the last turn is graded, and calling the tool earns nothing by itself.
model:
  name_or_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  policy:
    context_length: 8192  # crops shrink to what is left of it
    activation_checkpointing: true
    micro_batch_tokens: 8192
  sharding:
    expert_parallel_size: 8
    offload_by_phase: true
  rollout:
    group_size: 16
    max_new_tokens: 4096  # over all turns
    max_turns: 4  # three that may zoom, and the answer
    temperature: 1.0
  vllm:
    tensor_parallel_size: 2
    gpu_memory_utilization: 0.7
    enforce_eager: false  # CUDA graphs; a run goes on without them if they disagree with the trainer
    prefix_caching: false  # no GPU run has yet shown that cached Mamba states agree with the trainer
  advantage:
    leave_one_out: true
    normalize_by_std: true
    lower_bound: -10  # nearly equal peers would otherwise let one rollout steer a whole update
    upper_bound: 10
  loss:
    ratio_level: sequence
    aggregation: sequence
    clip_low: 0.2
    clip_high: 0.28
    kl_coefficient: 0
    mask_truncated: true
    sequence_error_threshold: 2
  optimizer:
    learning_rate: 3.0e-6
    betas: [0.9, 0.99]
    eps: 1.0e-8
    weight_decay: 0
    max_grad_norm: 1.0
    rollouts_per_update: 32
    warmup_steps: 10
    warmup_start_factor: 0.01
data:
  train: OpenGVLab/MMPR-Tiny
  val_fraction: 0.008
  prompts_per_step: 32
  max_val_prompts: 256
  tools: [zoom]
  tool_limits:
    calls_per_turn: 2
    media_per_episode: 4
  rewards:
    - {name: geo3k, options: {format_score: 0.1}}
trainer:  # one epoch, unless max_steps or max_epochs is given
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 2
  precision: bf16-mixed
  val_check_interval: 10
checkpoint:  # about 380 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/accuracy
  must_save_by: 3h45m
hardware:
  gpus: 16
  gpu_memory_gb: 80
seed_everything: 42
