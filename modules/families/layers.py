"""What training must know about the layers of a language model, beyond what transformers tells.

A family's `Layers` replaces transformers' own classes by subclasses that also derive from `Router`, `Experts` or
`Mamba`. The rest of Omni finds such layers by these three classes alone.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.nn.functional import pad

from omni.modules.distributed.dispatch import Dispatch
from omni.modules.families.transformers_compat import conventional_routers, decoder_blocks, run_experts

Layer = TypeVar("Layer", bound=nn.Module)
LowRankChange = Callable[[], tuple[Tensor, Tensor, float]]  # gives the two factors of all experts, and their scale


class Router(nn.Module):
    """Chooses each token's experts in float32, and can be made to repeat an earlier choice.

    List it before transformers' router class, whose `forward` returns logits, weights and the chosen experts.
    """

    num_experts: int
    replayed: Tensor | None = None  # [tokens, experts per token]: what the next call must choose

    def weights_of(self, logits: Tensor, chosen: Tensor) -> Tensor:
        """The weights that the router would give to the `chosen` experts, had it chosen them itself."""
        raise NotImplementedError(f"{type(self).__name__} needs a `weights_of` method to replay routes")

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        # Rounding would change which experts are chosen.
        with torch.autocast(hidden_states.device.type, enabled=False):
            logits, weights, chosen = super().forward(hidden_states.float())
        if self.replayed is not None:  # only the choice is given, so the router still learns from its weights
            chosen = self.replayed
            weights = self.weights_of(logits, chosen)
            self.replayed = None
        return logits, weights, chosen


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


class Mamba(nn.Module):
    """A Mamba mixer whose `forward` takes `branches`: a prompt's state goes to its responses, and no further."""

    hidden_size: int
    intermediate_size: int
    ssm_state_size: int
    chunk_size: int

    def without_kernels(self, hidden: Tensor) -> Tensor:
        """What the layer computes for `hidden` [B, L, width], in plain arithmetic. Start-up compares the two."""
        raise NotImplementedError


class Layers:
    """The layers of one family's language model. This base class suits any plain transformer."""

    replacements: ClassVar[Mapping[type[nn.Module], type[nn.Module]]] = {}  # from transformers' classes to ours
    # The weights of all of a layer's experts that vLLM takes in one tensor. Any other is cut as on disk.
    engine_stacks: ClassVar[tuple[str, ...]] = ()

    def __init__(self, config: Any) -> None:
        """`config` is that of the language model alone."""
        self.config = config

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have a `Router`."""
        return []

    @property
    def has_mamba(self) -> bool:
        """Whether there are `Mamba` layers. If so, `random_mamba` must be able to build one."""
        return False

    def random_mamba(self, device: torch.device) -> Mamba:
        """A new layer of the model's widths, on which the kernels are tuned and checked."""
        raise NotImplementedError

    def patch(self, decoder: nn.Module) -> None:
        """Prepare a new model for training. Its weights may not be loaded yet, and must keep their names and order."""
        for module in decoder.modules():
            if type(module) in self.replacements:
                module.__class__ = self.replacements[type(module)]

    def can_branch(self, decoder: Any) -> bool:
        """Whether samples can be packed and share a prompt. That needs every layer but full attention to see to it."""
        layer_types = getattr(self.config, "layer_types", None)
        has_window = getattr(self.config, "sliding_window", None) and not layer_types
        return not (decoder._is_stateful or has_window or set(layer_types or ()) - {"full_attention"})

    def can_fuse_attention(self, decoder: Any) -> bool:
        """Whether attention goes through torch's fused kernels, once `patch` has run."""
        return decoder.config._attn_implementation != "eager"

    def attention_layers(self, decoder: nn.Module) -> int:
        """How many layers keep keys and values while generating."""
        return len(decoder_blocks(decoder))

    def routers(self, decoder: nn.Module) -> list[nn.Module]:
        """What `model.policy.freeze_router` freezes."""
        return [*layers_of(decoder, Router)] or conventional_routers(decoder)

    def keeps_float32(self, module: nn.Module) -> bool:
        """Whether a module's own weights must not be rounded: a router's, and Mamba's decay, time step and skip."""
        return isinstance(module, Router | Mamba)

    def bypasses_adapter(self, parent: nn.Module, name: str) -> bool:
        """Whether a fused kernel reads the weight of that child directly, so that an adapter would do nothing."""
        return name in ("out_proj", "conv1d") and hasattr(parent, "conv1d")


def expert_count(decoder: nn.Module) -> int:
    """The experts of a layer, or 0 without `Experts`. If layers differ, the largest number that divides them all."""
    return math.gcd(*(layer.num_experts for layer in layers_of(decoder, Experts)))


def layers_of(module: nn.Module, kind: type[Layer]) -> list[Layer]:
    """All layers of that class within `module`, in the order in which they run."""
    return [part for part in module.modules() if isinstance(part, kind)]
