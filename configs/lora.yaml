# Overlay: train LoRA adapters of rank 16 in place of the weights. They need about ten times the learning rate.
model:
  lora:
    rank: 16
    alpha: 32
