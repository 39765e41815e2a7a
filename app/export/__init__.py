"""`omni export` and `omni average`: from checkpoints to a Hugging Face folder."""
