"""Builds a policy whose trained weights are spread over all ranks. No rank ever holds the whole model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor

from omni.modules.errors import require
from omni.modules.policy.family import Family
from omni.modules.policy.loading import empty_model, fill_model
from omni.modules.policy.policy import Policy
from omni.modules.policy.transformers_compat import (
    Float32Router,
    decoder_blocks,
    expert_modules,
    spread_experts,
)
from omni.modules.ranks import Lockstep
from omni.modules.settings.training import ShardingSettings
from omni.modules.sharding import deepspeed_compat


class Sharder:
    def __init__(self, settings: ShardingSettings, device: torch.device, compute_dtype: torch.dtype) -> None:
        self.settings, self.device, self.compute_dtype = settings, device, compute_dtype
        ranks, expert_ranks = torch.distributed.get_world_size(), settings.expert_parallel_size
        require(
            ranks % expert_ranks == 0,
            f"model.sharding.expert_parallel_size is {expert_ranks}, which does not divide the {ranks} ranks of this "
            "run. Change it, or trainer.devices.",
        )
        self.mesh = init_device_mesh(device.type, (ranks,))
        if expert_ranks > 1:  # neighbouring ranks exchange tokens, so that this stays within a node
            shape = (ranks // expert_ranks, expert_ranks)
            self.expert_mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replicas", "experts"))

    def load(self, family: Family, frozen: bool, towers_of: Policy | None = None) -> Policy:
        """Build on the meta device, shard the blocks, and only then read this rank's slices of them."""
        policy = Policy(family, empty_model(family), self.compute_dtype)
        policy.lockstep = Lockstep(self.device)
        if frozen:
            policy.freeze(self.compute_dtype)
        self._shard_blocks(policy)
        # The little that lies outside the blocks is read whole: a tower's fused tensors cannot be cut by rows.
        if self.settings.cpu_offload:  # a loaded slice lands on its mesh's device, whatever was asked for
            _fill(policy, torch.device("cpu"), lambda block: block.cpu())
        else:
            _fill(policy, self.device, lambda block: None)
        fully_shard(policy, ignored_params=_place_whole_parts(policy, towers_of, self.device), **self._options())
        with torch.no_grad():  # FSDP takes the first unit that is called for the root
            policy(policy.filler())
        return policy

    def _shard_blocks(self, policy: Policy) -> None:
        ranks = self.mesh.size()
        experts = expert_modules(policy.decoder)
        require(
            all(module.num_experts % ranks == 0 for module in experts),
            f"The model's experts cannot be divided evenly over {ranks} ranks. Use another number of devices.",
        )
        if self.settings.expert_parallel_size > 1:
            require(experts, "model.sharding.expert_parallel_size above 1 needs a Nemotron MoE model. Set it to 1.")
            spread_experts(policy.decoder, self.expert_mesh["experts"])
            for module in experts:
                fully_shard(module, **self._options(mesh=self.expert_mesh["replicas"]))
        if self.compute_dtype != torch.float32:
            for router in (module for module in policy.decoder.modules() if isinstance(module, Float32Router)):
                fully_shard(router, **self._options(dtype=torch.float32))
        for block in decoder_blocks(policy.decoder):
            fully_shard(block, **self._options())

    def _options(self, mesh: Any = None, dtype: torch.dtype | None = None) -> dict[str, Any]:
        return {
            "mesh": mesh or self.mesh,
            "reshard_after_forward": True,  # the root too, or a pass without gradients would leave it gathered
            "mp_policy": MixedPrecisionPolicy(dtype or self.compute_dtype, torch.float32, cast_forward_inputs=False),
            # Pinned blocks are rounded up to powers of two, which would add some 200 GB per node at full size.
            "offload_policy": CPUOffloadPolicy(pin_memory=False) if self.settings.cpu_offload else OffloadPolicy(),
        }


def load_partitioned(
    family: Family, device: torch.device, compute_dtype: torch.dtype, frozen: bool, towers_of: Policy | None = None
) -> Policy:
    """For ZeRO-3, whose pieces are not slices of a tensor: each block is read whole, and partitioned at once."""
    policy = Policy(family, empty_model(family), compute_dtype)
    policy.lockstep = Lockstep(device)
    if frozen:
        policy.freeze(torch.float32)
    _fill(policy, device, deepspeed_compat.partition)
    _place_whole_parts(policy, towers_of, device)
    if towers_of is not None:  # the policy's own engine comes with the optimizer
        deepspeed_compat.start_engine(3, decoder_blocks(policy.decoder), optimizer=None)
    return policy


def _fill(policy: Policy, device: torch.device, finish: Callable[[nn.Module], object]) -> None:
    """Read the weights, and `finish` each block as soon as it has its own."""
    trained = {name for name, parameter in policy.named_parameters() if parameter.requires_grad}
    waiting = decoder_blocks(policy.decoder)

    def finish_loaded() -> None:
        for block in [block for block in waiting if not any(weight.is_meta for weight in block.parameters())]:
            finish(block)
            waiting.remove(block)

    fill_model(policy.model, policy.family, device, finish_loaded)
    for name, parameter in policy.named_parameters():  # loading has replaced them
        parameter.requires_grad_(name in trained)


def _place_whole_parts(policy: Policy, towers_of: Policy | None, device: torch.device) -> set[nn.Parameter]:
    """Buffers, and the frozen towers, which are returned: ranks run them for different media, or not at all."""
    for name in policy.frozen_tower_names:
        owner, _, attribute = name.rpartition(".")
        weight = (towers_of or policy).model.get_parameter(name).detach().to(device)
        setattr(policy.model.get_submodule(owner), attribute, nn.Parameter(weight, requires_grad=False))
    for module in policy.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device))
    return {policy.model.get_parameter(name) for name in policy.frozen_tower_names}


def expert_ranks(parameter: torch.Tensor) -> int:
    """Over how many ranks a weight's gradient is already summed, because their tokens came to it."""
    is_spread = isinstance(parameter, DTensor) and "experts" in (parameter.device_mesh.mesh_dim_names or ())
    return parameter.device_mesh["experts"].size() if is_spread else 1  # type: ignore[attr-defined]
