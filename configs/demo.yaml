# SmolVLM-256M learns to count shapes, in minutes on a CPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  policy:
    processor_kwargs: {do_image_splitting: false, size: {longest_edge: 512}}
  rollout:
    group_size: 16
    context_length: 1024
    max_new_tokens: 3
    val_temperature: 0
  advantage:
    leave_one_out: false
  optimizer:
    learning_rate: 1.0e-5
    schedule: cosine
data:
  train: builtin:counting
  prompts_per_step: 4
  max_val_prompts: 64
trainer:
  max_steps: 20
  val_check_interval: 100
checkpoint:
  every_n_steps: 100
