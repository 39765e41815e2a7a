"""`omni doctor`: whether this machine, or this SLURM allocation, can train."""
