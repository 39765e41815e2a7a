"""Weights that FSDP or ZeRO-3 holds in pieces, seen whole."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


def is_partitioned(tensor: Tensor) -> bool:
    """Whether ZeRO-3 holds this weight in pieces. It leaves an empty tensor in the weight's place."""
    return hasattr(tensor, "ds_id")


def full_shape(tensor: Tensor) -> torch.Size:
    """The shape of a weight when it is whole."""
    return torch.Size(getattr(tensor, "ds_shape", tensor.shape))


@contextmanager
def partitions_gathered(tensors: Iterable[Tensor], to_modify: bool = False) -> Iterator[None]:
    """Make ZeRO-3's weights whole within this block. It is a collective, unless all are whole already."""
    absent = [tensor for tensor in tensors if is_partitioned(tensor) and tensor.shape != full_shape(tensor)]
    if not absent:
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters(absent, modifier_rank=0 if to_modify else None):
        yield


@contextmanager
def outer_weights_gathered(policy: nn.Module) -> Iterator[None]:
    """Make embeddings, head and trained towers whole, for use outside `Policy.forward`. Blocks gather themselves."""
    if not isinstance(policy, FSDPModule):
        yield
        return
    policy.unshard()
    try:
        yield
    finally:
        policy.reshard()
