# The thinker of Qwen2.5-Omni-7B on questions about videos and sounds, for 8 GPUs of 80 GB. It has not been tuned.
# Give your rows as --data.train. A clip is heard with its frames where its row sets use_audio_in_video.
model:
  name_or_path: Qwen/Qwen2.5-Omni-7B
  policy:
    context_length: 8192
    activation_checkpointing: true
    micro_batch_tokens: 8192
    video_frames: 16
    processor_kwargs:
      max_pixels: 1003520  # 1,280 tokens an image
      video_processor: {max_pixels: 200704}  # 256 tokens for every two frames
  rollout:
    group_size: 8
    max_new_tokens: 1024
    temperature: 1.0
  vllm:
    tensor_parallel_size: 1
    gpu_memory_utilization: 0.5
    enforce_eager: false  # CUDA graphs; a run goes on without them if they disagree with the trainer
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
    learning_rate: 1.0e-6
    betas: [0.9, 0.999]
    eps: 1.0e-8
    weight_decay: 0
    max_grad_norm: 1.0
    rollouts_per_update: 64  # a whole group for each GPU, so that it shares its prompt
data:
  train: builtin:beeps  # a stand-in
  prompts_per_step: 32
  max_val_prompts: 256
trainer:  # one epoch, unless max_steps or max_epochs is given
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 1
  precision: bf16-mixed
  val_check_interval: 10
checkpoint:  # about 90 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/accuracy
hardware:
  gpus: 8
  gpu_memory_gb: 80
seed_everything: 42
