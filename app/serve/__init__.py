"""`omni serve`: a vLLM server for a run's rollouts."""
