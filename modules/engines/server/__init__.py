"""Rollouts from `vllm serve` instances on other GPUs."""
