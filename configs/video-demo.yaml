# SmolVLM2-256M learns to count the frames in which a ball shows, in minutes on a CPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  policy:
    context_length: 1024
    video_frames: 4
    processor_kwargs:  # frames of 128 pixels, which are 4 tokens each
      size: {longest_edge: 128}
      max_image_size: {longest_edge: 128}
      image_seq_len: 4
  rollout:
    group_size: 16
    max_new_tokens: 2
    val_temperature: 0
  optimizer:
    learning_rate: 1.0e-5
    schedule: cosine
data:
  train: builtin:blinks
  prompts_per_step: 6
  max_val_prompts: 64
trainer:
  max_steps: 30
  val_check_interval: 100  # so only before and after
checkpoint:
  every_n_steps: 100
