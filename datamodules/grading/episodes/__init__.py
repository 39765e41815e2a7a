"""Grading episodes: what rewards see of them, and the rewards that only an episode can earn."""
