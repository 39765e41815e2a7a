"""A policy's weights as an engine takes them: whole, with their adapters merged, and under the engine's names."""

from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from omni.modules.distributed.gathering import full_shape, is_partitioned, partitions_gathered
from omni.modules.families.family import Family
from omni.modules.families.transformers_compat import checkpoint_name, checkpoint_tensors
from omni.modules.policy.adapters import Adapters, base_name, is_adapter


@dataclass(frozen=True)
class RefitWeights:
    """Yields the tensors of a refit, and gathers each only when it is asked for."""

    family: Family
    model: Any
    adapters: Adapters | None
    left_out: Set[str]  # the towers' names, for an engine that takes features
    device: torch.device
    compute_dtype: torch.dtype

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._state():
            yield from self._for_engine(name, self._merged(name, tensor)).items()

    def shapes(self) -> dict[str, torch.Size]:
        empty = ((name, torch.empty(full_shape(tensor), device="meta")) for name, tensor in self._state())
        return {name: tensor.shape for one in empty for name, tensor in self._for_engine(*one).items()}

    def _state(self) -> list[tuple[str, Tensor]]:
        state = self.model.state_dict(keep_vars=True).items()
        sent = ((name, tensor) for name, tensor in state if name not in self.left_out and not is_adapter(name))
        return [(base_name(name), tensor) for name, tensor in sent]

    def _for_engine(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        if (stack := self.family.layers.engine_stack(name, tensor)) is not None:
            stored = {checkpoint_name(self.model, name): stack}
        else:
            stored = checkpoint_tensors(self.model, {name: tensor})
        named = {self.family.engine_name(stored_name): part for stored_name, part in stored.items()}
        return {engine_name: part for engine_name, part in named.items() if engine_name}

    def _merged(self, name: str, tensor: Tensor) -> Tensor:
        """A weight, whole and with its adapter. Shards travel in the dtype in which the trainer computes."""
        if isinstance(tensor, DTensor):
            owner = self.model.get_submodule(name.rpartition(".")[0])
            dtype = torch.float32 if self.family.layers.keeps_float32(owner) else self.compute_dtype
            tensor = tensor.detach().to(self.device, dtype).full_tensor()  # type: ignore[attr-defined]
        with partitions_gathered([tensor]):
            whole = tensor.detach().clone() if is_partitioned(tensor) else tensor.detach()
        if self.adapters and name in self.adapters.layers:
            return (whole + self.adapters.delta(name)).to(whole.dtype)
        return whole
