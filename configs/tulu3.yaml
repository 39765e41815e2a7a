# Supervised fine-tuning of Llama-3.3-Nemotron-Super-49B on Tulu 3, for 64 GPUs of 80 GB.
method: sft
model:
  name_or_path: nvidia/Llama-3_3-Nemotron-Super-49B-v1_5
  policy:
    context_length: 32768
    trust_remote_code: true  # transformers has no class for this model, so the repository's own code runs
    activation_checkpointing: true
    micro_batch_tokens: 8192
  sharding:
    context_parallel_size: 4  # on one GPU, the inputs of the 80 blocks alone would take 43 GB
  optimizer:
    learning_rate: 1.0e-5
    betas: [0.9, 0.98]
    eps: 1.0e-8
    weight_decay: 0.01
    max_grad_norm: null
    warmup_steps: 10
    warmup_start_factor: 0.1
    schedule: cosine
    final_learning_rate: 2.0e-6
data:
  train: allenai/tulu-3-sft-mixture
  val_fraction: 0.05
  prompts_per_step: 128
  max_val_prompts: 1024
trainer:
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 8
  precision: bf16-mixed
  max_steps: 50
  val_check_interval: 5
checkpoint:  # about 600 GB each
  every_n_steps: 500
  keep: 2
  monitor: val/loss
  mode: min
acceptance:  # `omni accept RUN` checks it
  - {metric: train/loss, below: 2.0, at_step: 1}
  - {metric: train/loss, below: 1.5, at_step: 50}
hardware:
  gpus: 64
  gpu_memory_gb: 80
seed_everything: 42
