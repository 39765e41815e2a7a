# SmolVLM-256M on CLEVR-CoGenT, on one GPU or CPU.
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  policy:
    context_length: 1024
    processor_kwargs:  # one tile per image
      do_image_splitting: false
      size: {longest_edge: 512}
  rollout:
    group_size: 16
    max_new_tokens: 6
    val_temperature: 0
  optimizer:
    learning_rate: 1.0e-5
    warmup_steps: 2
    schedule: cosine
data:
  train: MMInstruction/Clevr_CoGenT_TrainA_70K_Complex
  val: MMInstruction/Clevr_CoGenT_ValA
  prompts_per_step: 8
  max_val_prompts: 64
  # A model this small neither reasons nor writes answer tags, so it is asked for the bare answer.
  prompt_template: "{question} Answer with one word or number."
  rewards:
    - {name: final_answer}
trainer:
  max_steps: 60
  val_check_interval: 20
checkpoint:  # 2 GB each
  every_n_steps: 20
  monitor: val/accuracy
