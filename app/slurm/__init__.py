"""`omni slurm`: a run as a job that requeues itself."""
