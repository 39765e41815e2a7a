"""What training must know about the layers of a language model, beyond what transformers tells.

A family's `Layers` replaces transformers' own classes by subclasses that also derive from `Router`, `Experts` or
`Recurrent`. The rest of Omni finds such layers by these three classes alone. The routers and experts of transformers'
models need no family for that.
"""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from omni.modules.families.layers.attention import attention_obstacle
from omni.modules.families.layers.moe import Experts, LowRankChange, Router
from omni.modules.families.layers.moe_blocks import is_router_part, moe_obstacle, prepare_moe_blocks
from omni.modules.families.layers.recurrent import Mamba, Recurrent
from omni.modules.families.layers.routers import RecognisedRouter
from omni.modules.families.transformers_compat import conventional_routers, decoder_blocks, empty_decoder

__all__ = ["Experts", "Layers", "LowRankChange", "Mamba", "Recurrent", "Router", "expert_count", "layers_of"]

Layer = TypeVar("Layer", bound=nn.Module)


class Layers:
    """The layers of one family's language model. This base class suits any plain transformer."""

    replacements: ClassVar[Mapping[type[nn.Module], type[nn.Module]]] = {}  # from transformers' classes to ours
    # The weights of all of a layer's experts that vLLM takes in one tensor. Any other is cut as on disk.
    engine_stacks: ClassVar[tuple[str, ...]] = ()
    optional_adapters: ClassVar[tuple[str, ...]] = ()  # linear layers that are adapted only if the user names them
    recurrent_class: ClassVar[type[Recurrent]] = Recurrent  # that of its `Recurrent` layers, if it has any

    def __init__(self, config: Any) -> None:
        """`config` is that of the language model alone."""
        self.config = config

    @property
    def moe_layers(self) -> list[int]:
        """The indices of the layers that have a `Router`."""
        return list(self._empty_routers)

    @property
    def num_experts(self) -> int:
        """How many experts a router chooses among."""
        routers = self._empty_routers.values()
        return max(router.num_experts for router in routers) if routers else self.config.num_local_experts

    @property
    def experts_per_token(self) -> int:
        """How many experts a router chooses for each token."""
        for router in self._empty_routers.values():
            if isinstance(router, RecognisedRouter):
                return router.behaviour.experts_per_token
        return self.config.num_experts_per_tok

    @property
    def has_recurrent(self) -> bool:
        """Whether there are `Recurrent` layers. If so, `random_recurrent` must be able to build one."""
        return False

    def random_recurrent(self, device: torch.device) -> Recurrent:
        """A new layer of the model's widths, on which the kernels are tuned and checked."""
        raise NotImplementedError

    def patch(self, decoder: nn.Module) -> None:
        """Prepare a new model for training. Its weights may not be loaded yet, and must keep their names and order."""
        self._replace_classes(decoder)

    def moe_obstacle(self, decoder: nn.Module) -> str | None:
        """Why a patched model with experts lacks a `Router` or `Experts`, and their features. None if it has both."""
        return moe_obstacle(decoder)

    def can_branch(self, decoder: Any) -> bool:
        """Whether samples can be packed and share a prompt. That needs every layer but full attention to see to it."""
        return not decoder._is_stateful and attention_obstacle(self.config) is None

    def splitting_obstacle(self, decoder: nn.Module, sharing_obstacle: str | None) -> str | None:
        """Why a patched model cannot take `split`, or None. The layers that take `branches` are the ones to do it."""
        for layer in layers_of(decoder, Recurrent):
            if not layer.can_split:
                return f"its {layer.title} layers need whole rows"
        if any(getattr(module, "rope_type", None) == "longrope" for module in decoder.modules()):
            return "its rotary embedding (longrope) changes with the last position that a rank sees"
        return sharing_obstacle

    def can_fuse_attention(self, decoder: Any) -> bool:
        """Whether attention goes through torch's fused kernels, once `patch` has run."""
        return decoder.config._attn_implementation != "eager"

    def attention_layers(self, decoder: nn.Module) -> int:
        """How many layers keep keys and values while generating."""
        return len(decoder_blocks(decoder))

    def engine_stack(self, name: str, weight: Tensor) -> Tensor | None:
        """A weight of all of a layer's experts as vLLM takes it uncut. None for any that must be cut as on disk."""
        return weight if weight.ndim == 3 and name.rpartition(".")[2] in self.engine_stacks else None

    def routers(self, decoder: nn.Module) -> list[nn.Module]:
        """What `model.policy.freeze_router` freezes."""
        return [*filter(is_router_part, decoder.modules())] or conventional_routers(decoder)

    def keeps_float32(self, module: nn.Module) -> bool:
        """Whether a module's own weights must not be rounded: a router's, and a recurrent layer's decay."""
        return is_router_part(module) or isinstance(module, Recurrent)

    def bypasses_adapter(self, parent: nn.Module, name: str) -> bool:
        """Whether a fused kernel reads the weight of that child directly, so that an adapter would do nothing."""
        return name in ("out_proj", "conv1d") and hasattr(parent, "conv1d")

    def _replace_classes(self, decoder: nn.Module) -> None:
        for module in decoder.modules():
            if type(module) in self.replacements:
                module.__class__ = self.replacements[type(module)]
        prepare_moe_blocks(decoder, self.config)

    @cached_property
    def _empty_routers(self) -> dict[int, Router]:
        """By layer, the routers of a model without weights. Configs say in too many ways which layers have one."""
        has_experts = any("expert" in name for name in vars(self.config))
        decoder = empty_decoder(self.config) if has_experts else None
        if decoder is None:
            return {}
        self._replace_classes(decoder)
        blocks = enumerate(decoder_blocks(decoder))
        return {index: router for index, block in blocks for router in layers_of(block, Router)}


def expert_count(decoder: nn.Module) -> int:
    """The experts of a layer, or 0 without `Experts`. If layers differ, the largest number that divides them all."""
    return math.gcd(*(layer.num_experts for layer in layers_of(decoder, Experts)))


def layers_of(module: nn.Module, kind: type[Layer]) -> list[Layer]:
    """All layers of that class within `module`, in the order in which they run."""
    return [part for part in module.modules() if isinstance(part, kind)]
