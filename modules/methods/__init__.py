"""The Lightning modules: one for each way of training, on a common base."""
