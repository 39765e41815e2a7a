# A tiny random Omni, offline, seconds a step. Lay it over a recipe to try that recipe's data and algorithm.
# On its own it trains on `builtin:colors`, the default of data.train.
model:
  name_or_path: builtin:tiny-omni
  policy:
    context_length: 2048
    video_frames: 32  # more would not fit the context
    processor_kwargs: {}
  sharding:
    expert_parallel_size: 1
    context_parallel_size: 1
    shard_group_size: null
    cpu_offload: false
    offload_by_phase: null
  rollout:
    group_size: 8
    max_new_tokens: 16
  vllm:
    tensor_parallel_size: 1
    gpu_memory_utilization: 0.2
  server:
    nodes: 0
  optimizer:
    learning_rate: 1.0e-3  # a rate for 30B parameters would not move these
    rollouts_per_update: 32
data:
  prompts_per_step: 8
  max_val_prompts: 32
trainer:
  accelerator: auto
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: 32-true
  max_steps: 20
acceptance: []  # a recipe's thresholds are for its own model
hardware:
  gpus: 0
