"""How the ranks of an FSDP run are grouped: into copies of the model, its shards, and groups that share experts."""

import math
from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from omni.modules.errors import require
from omni.modules.families.layers import Experts, layers_of


@dataclass(frozen=True)
class Meshes:
    """What `fully_shard` and expert parallelism spread over. With several copies, `copies` is a first axis (HSDP)."""

    weights: DeviceMesh
    expert_weights: DeviceMesh | None = None  # the ranks that have the same experts; None without expert parallelism
    experts: DeviceMesh | None = None  # the ranks that exchange tokens


def shard_group_size(ranks: int, decoder: nn.Module) -> int:
    """How many ranks hold one copy of the model between them. Each must get a whole number of experts."""
    return math.gcd(ranks, *(module.num_experts for module in layers_of(decoder, Experts)))


def build_meshes(decoder: nn.Module, expert_parallel_size: int, device: torch.device, timeout: timedelta) -> Meshes:
    """Neighbouring ranks exchange tokens and share a copy, so that most traffic stays within a node."""
    ranks = torch.distributed.get_world_size()
    shards = shard_group_size(ranks, decoder)
    copies = {"copies": ranks // shards} if shards < ranks else {}
    weights = _mesh(copies | {"shards": shards}, device, timeout)
    if expert_parallel_size == 1:
        return Meshes(weights)
    require(
        layers_of(decoder, Experts),
        "model.sharding.expert_parallel_size above 1 needs a model whose family can spread its experts. Set it to 1.",
    )
    require(
        shards % expert_parallel_size == 0,
        f"model.sharding.expert_parallel_size is {expert_parallel_size}, which does not divide the model's "
        f"{layers_of(decoder, Experts)[0].num_experts} experts. Use {shards}, or a divisor of it.",
    )
    same_experts = copies | {"replicas": shards // expert_parallel_size}
    mesh = _mesh(same_experts | {"experts": expert_parallel_size}, device, timeout)
    return Meshes(weights, mesh[tuple(same_experts)], mesh["experts"])


def ranks_along(tensor: Tensor, axis: str) -> int:
    """The size of one axis of a weight's mesh. It is 1 for a weight that is not spread along it."""
    if isinstance(tensor, DTensor) and axis in (tensor.device_mesh.mesh_dim_names or ()):
        return tensor.device_mesh[axis].size()
    return 1


def is_first_copy(tensor: DTensor) -> bool:
    """Whether this rank's rows are the ones to store, among the ranks that hold the same."""
    return ranks_along(tensor, "copies") == 1 or tensor.device_mesh.get_local_rank("copies") == 0


def _mesh(axes: dict[str, int], device: torch.device, timeout: timedelta) -> DeviceMesh:
    mesh = init_device_mesh(device.type, tuple(axes.values()), mesh_dim_names=tuple(axes))
    for group in mesh.get_all_groups():  # a new group takes NCCL's default of ten minutes, not the main group's
        group.set_timeout(timeout)
    return mesh
