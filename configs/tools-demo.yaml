# SmolVLM-256M learns to zoom on the card that it is asked about, in minutes on a CPU. Run it with `make demo-tools`,
# which first makes its model with tools-demo-start.yaml.
model:
  name_or_path: runs/tools-demo-model
  policy:
    context_length: 512
    tool_format: short
  rollout:
    group_size: 8
    max_turns: 2  # one call, and the answer
    max_new_tokens: 12
  optimizer:
    learning_rate: 5.0e-6
    schedule: cosine
data:
  train: builtin:cards
  tools: [omni.datamodules.generated.cards.zoom]
  prompts_per_step: 4
  shuffle: false  # each step then asks for all four colours, so that no favourite colour is rewarded
  max_val_prompts: 96
trainer:
  max_steps: 20
  val_check_interval: 100  # so only before and after
checkpoint:
  every_n_steps: 100
