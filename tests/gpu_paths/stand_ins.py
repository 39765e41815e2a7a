import torch


class OnGPU:
    """A policy that claims to be on a GPU, so that the engines take their GPU paths."""

    device = torch.device("cuda", 0)

    def __init__(self, policy):
        self._policy = policy

    def __getattr__(self, name):
        return getattr(self._policy, name)
