"""The two parts of a mixture-of-experts layer, as Omni trains them."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import pad

from omni.modules.distributed.dispatch import Dispatch
from omni.modules.families.transformers_compat import run_experts

LowRankChange = Callable[[], tuple[Tensor, Tensor, float]]  # gives the two factors of all experts, and their scale


class Router(nn.Module):
    """Chooses each token's experts in float32, and can be made to repeat an earlier choice.

    List it before transformers' router class, whose `forward` returns logits, weights and the chosen experts.
    """

    num_experts: int
    output_order = (0, 1, 2)  # where the logits, the weights and the chosen experts stand in what `forward` returns
    replayed: Tensor | None = None  # [tokens, experts per token]: what the next call must choose

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The weights that the router would give to the `chosen` experts, had it chosen them itself."""
        raise NotImplementedError(f"{type(self).__name__} needs a `weights_of` method to replay routes")

    def forward(self, hidden_states: Tensor, *further: Any, **named: Any) -> tuple[Tensor, ...]:
        logits, weights, chosen = self.output_order
        # Rounding would change which experts are chosen.
        with torch.autocast(hidden_states.device.type, enabled=False):
            outputs = list(super().forward(hidden_states.float(), *further, **named))
            if self.replayed is not None:  # only the choice is given, so the router still learns from its weights
                outputs[chosen] = self.replayed
                outputs[weights] = self.weights_of(outputs[logits], self.replayed)
                self.replayed = None
        return tuple(outputs)


class Experts(nn.Module):
    """All experts of a layer in stacked weights, which can be spread over ranks and still take adapters.

    List it before transformers' class of experts, whose weights it runs and whose `forward` it replaces. It casts and
    adapts the weights at the last moment, when they are gathered and are this rank's experts alone.
    """

    num_experts: int
    low_rank_changes: Mapping[str, LowRankChange] = {}  # by weight, while its adapter is on
    _mesh: DeviceMesh | None = None  # the ranks that share the experts out

    @property
    def is_spread(self) -> bool:
        return self._mesh is not None

    def spread(self, mesh: DeviceMesh) -> None:
        """Before the weights are loaded: keep this rank's run of the experts, and send tokens to the others' ranks."""
        self._mesh = mesh
        for name, weight in list(self.named_parameters(recurse=False)):
            own = distribute_tensor(weight, mesh, [Shard(0)], src_data_rank=None)
            self.register_parameter(name, nn.Parameter(own, weight.requires_grad))

    def forward(self, tokens: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """For `tokens` [T, width]: the sum of what their `chosen` experts answer, under `weights` [T, choices]."""
        device = tokens.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else next(self.parameters()).dtype
        stacks = {name: self._own_stack(name, dtype) for name, _ in self.named_parameters(recurse=False)}
        # CUDA's autocast would square and add in float32, which doubles the traffic.
        with torch.autocast(device, enabled=False):
            dispatch = Dispatch(chosen, self.num_experts, None if self._mesh is None else self._mesh.get_group())
            rows = dispatch.to_experts(tokens.to(dtype))
            if len(rows):
                answers = run_experts(self, stacks, rows, dispatch.counts)
            else:  # grouped products take no empty input, and this rank must still join the backward pass
                one_for_the_first = pad(dispatch.counts[1:], (1, 0), value=1)
                answers = run_experts(self, stacks, pad(rows, (0, 0, 0, 1)), one_for_the_first)[:0]
            return dispatch.from_experts(answers, weights)

    def _own_stack(self, name: str, dtype: torch.dtype) -> Tensor:
        stored = getattr(self, name)
        stack = (stored.to_local() if isinstance(stored, DTensor) else stored).to(dtype)
        if name not in self.low_rank_changes:
            return stack
        left, right, scale = self.low_rank_changes[name]()
        first = 0 if self._mesh is None else self._mesh.get_local_rank() * len(stack)
        own = slice(first, first + len(stack))
        return torch.baddbmm(stack, left[own], right[own], alpha=scale)
