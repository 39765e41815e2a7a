"""Finds the mixture-of-experts blocks of any model, and gives them a `Router` and `Experts`."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import nn

from omni.modules.families.layers.block_routing import AsksItsChoice, Choice, Float32Linear, routes_in_the_block
from omni.modules.families.layers.moe import Experts, Router
from omni.modules.families.layers.routers import Behaviour, RecognisedRouter, recognise
from omni.modules.families.layers.weighted_inputs import GatedExperts, SigmoidTopKRouter, WeighsInputs, weighs_inputs
from omni.modules.families.transformers_compat import decoder_blocks, has_experts_interface

_ROUTER_PART = "_is_router_part"
_WITHOUT_ROUTER = "no float32 router, expert load or routing replay"
_WITHOUT_EXPERTS = "no expert parallelism"


@dataclass(frozen=True)
class MoeBlock:
    """A module that sends tokens to experts, and its two parts."""

    module: nn.Module
    router: nn.Module
    experts: nn.Module


def moe_blocks(root: nn.Module) -> list[MoeBlock]:
    """All such blocks within `root`. transformers gives them no base class, but names their parts alike."""
    found = []
    for module in root.modules():
        parts = dict(module.named_children())
        router = module.choice if isinstance(module, AsksItsChoice) else parts.get("router", parts.get("gate"))
        if router is not None and "experts" in parts:
            found.append(MoeBlock(module, router, _without_adapter(parts["experts"])))
    return found


def prepare_moe_blocks(decoder: nn.Module, config: Any) -> None:
    """Replace the routers and the experts that a family has left, as far as they are understood."""
    blocks = moe_blocks(decoder)
    if blocks and not _has_parallel_blocks(decoder):
        for block in blocks:
            if weighs_inputs(block.module):
                _make_usual(block, config)
            if not isinstance(block.experts, Experts) and has_experts_interface(block.experts):
                _mix_in(Experts, block.experts)
        _replace_routers([block for block in blocks if not isinstance(block.router, Router)], config.hidden_size)
    for router in (module for module in decoder.modules() if isinstance(module, Router | Float32Linear)):
        for part in router.modules():
            setattr(part, _ROUTER_PART, True)


def is_router_part(module: nn.Module) -> bool:
    """Whether it is a `Router`, lies within one, or gives one its logits."""
    return isinstance(module, Router) or getattr(_without_adapter(module), _ROUTER_PART, False)


def moe_obstacle(decoder: nn.Module) -> str | None:
    """See `Layers.moe_obstacle`."""
    blocks = moe_blocks(decoder)
    routers = [block.router for block in blocks if not isinstance(block.router, Router)]
    experts = [block.experts for block in blocks if not isinstance(block.experts, Experts)]
    if not blocks:
        others = [module for module in decoder.modules() if type(module).__name__.endswith("Experts")]
        experts = [module for module in others if not isinstance(module, Experts)]
        routers = [] if any(map(is_router_part, decoder.modules())) else experts
    if (routers or experts) and _has_parallel_blocks(decoder):
        return f"a layer has several sets of experts, so there is {_WITHOUT_ROUTER}, and {_WITHOUT_EXPERTS}"
    reasons = []
    if routers:
        name = type(routers[0]).__name__
        reasons.append(f"{name} routes by a rule that Omni does not know, so there is {_WITHOUT_ROUTER}")
    if experts:
        name = type(experts[0]).__name__
        reasons.append(f"{name} lacks transformers' common interface of experts, so there is {_WITHOUT_EXPERTS}")
    return "; ".join(reasons) or None


def _make_usual(block: MoeBlock, config: Any) -> None:
    _mix_in(WeighsInputs, block.module)
    block.router.__class__ = SigmoidTopKRouter
    _mix_in(GatedExperts, block.experts)
    block.experts.config = config


def _replace_routers(blocks: list[MoeBlock], width: int) -> None:
    """All or none: a replay that left some layers out would not be one."""
    found: list[tuple[MoeBlock, Any, Behaviour]] = []
    for block in blocks:
        router: Any = block.router
        inputs = width
        if routes_in_the_block(block.module, router):
            inputs = router.out_features
            router = Choice(block.module)
        behaviour = recognise(router, block.module, inputs)
        if behaviour is None:
            return
        found.append((block, router, behaviour))
    for block, router, behaviour in found:
        if router is not block.router:
            _mix_in(AsksItsChoice, block.module)
            block.module.choice = router
            block.router.__class__ = Float32Linear
        _mix_in(RecognisedRouter, router)
        router.adopt(behaviour)


def _has_parallel_blocks(decoder: nn.Module) -> bool:
    """Whether a layer has several, as one for text and one for images. Ranks would then not all call the same."""
    return any(len(moe_blocks(layer)) > 1 for layer in decoder_blocks(decoder))


def _without_adapter(module: Any) -> nn.Module:
    return module.get_base_layer() if hasattr(module, "get_base_layer") else module


def _mix_in(ours: Any, module: Any) -> None:
    """Make `module` an instance of `ours` too, whose methods then come first."""
    module.__class__ = _derived(ours, module.__class__)


@cache
def _derived(ours: type[nn.Module], theirs: type[nn.Module]) -> type[nn.Module]:
    return type(theirs.__name__, (ours, theirs), {"__module__": theirs.__module__})
