"""From trained weights to a Hugging Face folder, for `omni export` and for `save_pretrained`."""
