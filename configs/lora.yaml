# Overlay: train LoRA adapters of rank 16 in place of the weights, at about ten times the rate that those take.
# For another rate, give --model.optimizer.learning_rate after this file.
model:
  lora:
    rank: 16
    alpha: 32
  optimizer:
    learning_rate: 1.0e-5
