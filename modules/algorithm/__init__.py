"""The mathematics of a step: shaping, advantages, losses and metrics. Nothing here runs a model."""
