# Nemotron-3-Nano-Omni on CLEVR, MMPR and text maths at once, for 8 GPUs of 80 GB.
model:
  name_or_path: nvidia/Nemotron-3-Nano-Omni-30B-A3B-Reasoning-BF16
  policy:
    context_length: 8192
    activation_checkpointing: true
    micro_batch_tokens: 8192
  sharding:
    expert_parallel_size: 8
    offload_by_phase: true  # weights, gradients and Adam come to 63 GB per GPU
  rollout:
    group_size: 16
    max_new_tokens: 4096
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
    ratio_level: token
    aggregation: token
    clip_low: 0.2
    clip_high: 0.2
    kl_coefficient: 0.01
    kl_input_clamp: 20
    kl_output_clamp: 10
  optimizer:
    learning_rate: 5.0e-7
    betas: [0.9, 0.999]
    eps: 1.0e-8
    weight_decay: 0.01
    max_grad_norm: 1.0
    rollouts_per_update: 32
    warmup_steps: 50
    warmup_start_factor: 0.1
data:  # each data set has its own template, rewards and metrics, and some of its rows are held out
  train:
    clevr:
      path: MMInstruction/Clevr_CoGenT_TrainA_70K_Complex
      weight: 1
      rewards:
        - {name: format, weight: 0.2}
        - {name: exact_alnum, weight: 0.8}
    mmpr:
      path: OpenGVLab/MMPR-Tiny
      weight: 2
      rewards:
        - {name: geo3k}
    maths:
      path: agentica-org/DeepScaleR-Preview-Dataset
      weight: 1
      columns: {question: problem}
      prompt_template: "{question}\nReason step by step, and give the final answer in \\boxed{}."
      rewards:
        - {name: math_verify}
  prompts_per_step: 32
  max_val_prompts: 128
trainer:  # one epoch, unless max_steps or max_epochs is given
  accelerator: gpu
  strategy: fsdp
  devices: 8
  num_nodes: 1
  precision: bf16-mixed
  val_check_interval: 10
checkpoint:  # about 380 GB each
  every_n_steps: 10
  keep: 2
  monitor: val/accuracy
hardware:
  gpus: 8
  gpu_memory_gb: 80
seed_everything: 42
