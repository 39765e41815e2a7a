# Llama-3.3-Nemotron-Super-49B on HelpSteer3, for 32 GPUs of 80 GB.
model:
  name_or_path: nvidia/Llama-3_3-Nemotron-Super-49B-v1_5
  policy:
    trust_remote_code: true  # its architecture is not in transformers, so this runs Python from the model's repository
    context_length: 32768
    activation_checkpointing: true
    micro_batch_tokens: 8192
  sharding:
    context_parallel_size: 4  # on one GPU, the inputs of the 80 blocks alone would take 43 GB
    offload_by_phase: true
  rollout:
    group_size: 16
    max_new_tokens: 32768
    temperature: 1.0
  vllm:
    tensor_parallel_size: 4
    gpu_memory_utilization: 0.7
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
    clip_high: 0.2
    kl_coefficient: 0.01
    kl_input_clamp: 20
    kl_output_clamp: 10
  optimizer:
    learning_rate: 3.0e-7
    betas: [0.9, 0.999]
    eps: 1.0e-8
    weight_decay: 0.01
    max_grad_norm: 1.0
    rollouts_per_update: 64
    warmup_steps: 13
    warmup_start_factor: 0.1
data:
  train:
    helpsteer3: {path: nvidia/HelpSteer3, subset: preference, split: train}
  val:
    helpsteer3: {path: nvidia/HelpSteer3, subset: preference, split: validation}
  prompts_per_step: 64
  max_val_prompts: 256
  rewards:  # words shared with the preferred response, which says nothing about whether an answer is right
    - {name: code_jaccard}
trainer:
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 4  # NeMo RL has 16, but an update has only 64 rollouts
  precision: bf16-mixed
  max_steps: 10
  val_check_interval: 10
  num_sanity_val_steps: 0  # no validation before the first step
checkpoint:  # about 600 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/reward
acceptance:  # `omni accept RUN` checks it
  - {metric: train/token_mult_prob_error, below: 1.1}
hardware:
  gpus: 32
  gpu_memory_gb: 80
seed_everything: 42
