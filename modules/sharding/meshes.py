"""The process groups of an FSDP run, built from its `Layout`."""

from dataclasses import dataclass
from datetime import timedelta

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from omni.modules.distributed.layout import Layout


@dataclass(frozen=True)
class Meshes:
    """What `fully_shard` and expert parallelism spread over."""

    weights: DeviceMesh
    expert_weights: DeviceMesh | None = None  # the ranks that have the same experts; None without expert parallelism
    experts: DeviceMesh | None = None  # the ranks that exchange tokens


def build_meshes(layout: Layout, device: torch.device, timeout: timedelta) -> Meshes:
    """Make the groups. All ranks must call this."""
    layout.check()
    weights = _mesh(layout.weight_axes, device, timeout)
    if layout.expert_ranks == 1:
        return Meshes(weights)
    mesh = _mesh(layout.expert_axes, device, timeout)
    *same_experts, _ = layout.expert_axes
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
