# SmolVLM2-256M learns to name both colours of a ball that changes colour, in minutes on a CPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  policy:
    context_length: 1024
    video_frames: 2
    processor_kwargs:  # frames of 256 pixels, which are 16 tokens each
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
  rollout:
    group_size: 16
    max_new_tokens: 3
    val_temperature: 0
  optimizer:
    learning_rate: 1.0e-5
    schedule: cosine
data:
  train: builtin:blinks
  prompts_per_step: 6
  max_val_prompts: 48
trainer:
  max_steps: 16
  val_check_interval: 100  # so only before and after
checkpoint:
  every_n_steps: 100
