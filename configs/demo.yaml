# SmolVLM-256M learns to count shapes, in minutes on a CPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  policy:
    context_length: 1024
    processor_kwargs:  # one tile of 384 pixels, which is 36 tokens and half the tower's usual work
      do_image_splitting: false
      size: {longest_edge: 384}
      max_image_size: {longest_edge: 384}
      image_seq_len: 36
  rollout:
    group_size: 24
    max_new_tokens: 3
    temperature: 1.6  # so that other counts still get tried: a group that is wrong throughout teaches nothing
    val_temperature: 0
  optimizer:
    learning_rate: 5.0e-6
    schedule: cosine
data:
  train: builtin:counting
  prompts_per_step: 6
  max_val_prompts: 64
trainer:
  max_steps: 40
  val_check_interval: 100  # so only before and after
checkpoint:
  every_n_steps: 100
