# Qwen3.5-9B on Geometry3K, for 8 GPUs of 80 GB. The objective of geometry3k.yaml. It has not been tuned.
model:
  name_or_path: Qwen/Qwen3.5-9B
  policy:
    context_length: 8192
    activation_checkpointing: true
    micro_batch_tokens: 8192
  rollout:
    group_size: 16
    max_new_tokens: 4096
    temperature: 1.0
  vllm:
    tensor_parallel_size: 1
    gpu_memory_utilization: 0.5
    enforce_eager: false  # CUDA graphs; a run goes on without them if they disagree with the trainer
    prefix_caching: false  # no GPU run has yet shown that cached delta-net states agree with the trainer
  advantage:
    leave_one_out: true
    normalize_by_std: true
    lower_bound: -10  # nearly equal peers would otherwise let one rollout steer a whole update
    upper_bound: 10
  loss:
    ratio_level: token
    aggregation: token
    clip_low: 0.2
    clip_high: 0.2
    kl_coefficient: 0.01
    kl_input_clamp: 20
    kl_output_clamp: 10
  optimizer:
    learning_rate: 1.0e-6
    betas: [0.9, 0.999]
    eps: 1.0e-8
    weight_decay: 0.01
    max_grad_norm: 1.0
    rollouts_per_update: 128  # a whole group for each GPU, so that it shares its prompt
    warmup_steps: 10
    warmup_start_factor: 0.1
data:
  train: hiyouga/geometry3k
  val:
    geometry3k: {path: hiyouga/geometry3k, split: validation}
  prompts_per_step: 32
  max_val_prompts: 300
  rewards:
    - {name: format, weight: 0.1}
    - {name: math_expr, weight: 0.9}
trainer:
  max_epochs: 4  # of 65 steps each
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 1
  precision: bf16-mixed
  val_check_interval: 10
checkpoint:  # about 110 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/accuracy
hardware:
  gpus: 8
  gpu_memory_gb: 80
seed_everything: 42
