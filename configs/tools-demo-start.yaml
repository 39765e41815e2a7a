# The supervised start of tools-demo.yaml: SmolVLM-256M learns how to call `zoom`, but not on which card.
method: sft
model:
  name_or_path: HuggingFaceTB/SmolVLM-256M-Instruct
  policy:
    context_length: 512
    tool_format: short
    processor_kwargs:  # one tile of 256 pixels, in which a digit is 3 pixels high
      do_image_splitting: false
      size: {longest_edge: 256}
      max_image_size: {longest_edge: 256}
      image_seq_len: 16
  optimizer:
    learning_rate: 1.0e-5
data:
  train: builtin:card-zooms
  tools: [omni.datamodules.generated.cards.zoom]
  prompts_per_step: 8
  shuffle: false  # so that each step zooms on every colour equally often
  val_fraction: 0
trainer:
  max_steps: 5  # a longer start would teach it to ignore the question, which RL is slow to undo
checkpoint:
  every_n_steps: 100
