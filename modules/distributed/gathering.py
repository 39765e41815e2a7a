"""Weights that FSDP or ZeRO-3 holds in pieces, seen whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def is_partitioned(tensor: Tensor) -> bool:
    """By ZeRO-3, which leaves an empty tensor in the weight's place."""
    return hasattr(tensor, "ds_id")


def full_shape(tensor: Tensor) -> torch.Size:
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


@contextmanager
def partitions_gathered(tensors: Iterable[Tensor], to_modify: bool = False) -> Iterator[None]:
    """A collective, unless none of the tensors is waiting in pieces."""
    absent = [tensor for tensor in tensors if is_partitioned(tensor) and tensor.shape != full_shape(tensor)]
    if not absent:
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(absent, modifier_rank=0 if to_modify else None):
        yield


@contextmanager
def outer_weights_gathered(policy: nn.Module) -> Iterator[None]:
    """Embeddings, head and trained towers, for use outside `Policy.forward`. Blocks gather themselves."""
    if not isinstance(policy, FSDPModule):
        yield
        return
    policy.unshard()
    try:
        yield
    finally:
        policy.reshard()
