# video.yaml's task on 256 frames of each video, for 8 GPUs of 80 GB. Give your rows as --data.train.
model:
  name_or_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  policy:
    context_length: 65536
    freeze_router: true
    activation_checkpointing: true
    micro_batch_tokens: 16384
    video_frames: 256
    processor_kwargs:  # up to 256 tokens for each pair of frames, and 32,768 for a video
      video_target_num_patches: 1024
      video_maintain_aspect_ratio: true
    chat_template_kwargs:
      enable_thinking: true
  sharding:
    expert_parallel_size: 4
    context_parallel_size: 4
    cpu_offload: true  # weights, gradients and Adam would take 63 GB of each GPU
  rollout:
    group_size: 2
    max_new_tokens: 65536
    temperature: 1.0
  vllm:
    tensor_parallel_size: 4
    gpu_memory_utilization: 0.6
    enforce_eager: false  # CUDA graphs; a run goes on without them if they disagree with the trainer
    prefix_caching: false  # no GPU run has yet shown that cached Mamba states agree with the trainer
  advantage:
    leave_one_out: true
    normalize_by_std: true
    lower_bound: -10  # nearly equal peers would otherwise let one rollout steer a whole update
    upper_bound: 10
  loss:
    ratio_level: token
    aggregation: token
    clip_low: 0.2
    clip_high: 0.28
    kl_coefficient: 0
    mask_truncated: true
  optimizer:
    learning_rate: 3.0e-6
    betas: [0.9, 0.999]
    eps: 1.0e-8
    weight_decay: 0
    max_grad_norm: 1.0
    rollouts_per_update: 4
data:
  train: builtin:long-blinks  # a stand-in. NeMo Gym rows with `options` are graded as multiple choice
  prompts_per_step: 2
  shuffle: false
  max_val_prompts: null
trainer:  # one epoch, unless max_steps or max_epochs is given
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 1  # a step has two prompts, which occupy two engines
  precision: bf16-mixed
  val_check_interval: 500
  num_sanity_val_steps: 0  # no validation before the first step
checkpoint:  # about 380 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/reward
  must_save_by: 3h40m
hardware:
  gpus: 8
  gpu_memory_gb: 80
seed_everything: 42
