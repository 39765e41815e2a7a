# SmolLM2-360M on GSM8K's word problems, on one GPU or CPU.
# For a copy on your disk, add `--data.train train.jsonl`.
model:
  name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct
  policy:
    context_length: 1024
  rollout:
    group_size: 16  # a small model is seldom right, and a group that is wrong throughout teaches nothing
    max_new_tokens: 320
    temperature: 0.7
    val_temperature: 0
  optimizer:
    learning_rate: 3.0e-6
    warmup_steps: 5
    schedule: cosine
data:
  # Validation holds out training rows, so the test split stays unseen, and a file of your own replaces all the data.
  train:
    gsm8k: {path: openai/gsm8k, subset: main}
  prompts_per_step: 8
  max_val_prompts: 128
  # Unasked, a small model ends with "44 eggs in 4 weeks", whose last number is not the answer.
  prompt_template: "{question}\nThink step by step, and end with \"The answer is\" and the number."
  rewards:
    - {name: math_verify}
trainer:
  max_steps: 200
  val_check_interval: 25
checkpoint:  # 4 GB each
  every_n_steps: 25
