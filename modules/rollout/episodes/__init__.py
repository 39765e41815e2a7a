"""Rollouts of several turns: the model samples, its session answers, and the answer is appended."""
