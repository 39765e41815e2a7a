# One GPU, alone or over a recipe: 80 GB train a 3B vision model, or a 7B one with lora.yaml. Name the model.
model:
  policy:
    context_length: 4096
    processor_kwargs: {}  # a recipe's are for its own model
    activation_checkpointing: true
    micro_batch_tokens: 4096
  sharding:
    expert_parallel_size: 1
    context_parallel_size: 1
    shard_group_size: null
    cpu_offload: false
    offload_by_phase: null  # only if the run does not fit without
  vllm:
    tensor_parallel_size: 1
    gpu_memory_utilization: null  # what the trainer leaves
    prefix_caching: true
trainer:
  accelerator: gpu
  strategy: auto
  devices: 1
  num_nodes: 1
  precision: auto
acceptance: []  # a recipe's thresholds are for its own model
hardware:  # no size is demanded: `omni fit` plans for the GPU that it finds
  gpus: 0
  gpu_memory_gb: 80  # what `omni plan` assumes on a machine without a GPU
