"""Records which experts a model's routers choose, and makes them choose given ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.families.layers import Router, layers_of
from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.types import Arguments, Metrics


def routes_dtype(experts: int) -> torch.dtype:
    """The smallest type for an expert's index. Every rank holds a whole step's routes, 138 a token at full size."""
    return torch.uint8 if experts <= 256 else torch.int16


def routers_of(module: nn.Module) -> list[Router]:
    """The routers whose choices can be recorded and replayed."""
    return layers_of(module, Router)


def with_routes(routers: Sequence[Router], run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The result of one forward pass, and the experts that it used: [B * L, layers, experts per token]."""
    chosen: list[Tensor] = []
    dtype = routes_dtype(routers[0].num_experts)

    def record(router: Any, inputs: Any, outputs: Sequence[Tensor]) -> None:
        chosen.append(outputs[router.output_order[2]].to(dtype))

    # The hooks are gone before a backward pass recomputes anything.
    hooks = [router.register_forward_hook(record) for router in routers]
    try:
        return run(), torch.stack(chosen, dim=1)
    finally:
        for hook in hooks:
            hook.remove()


def accept_routes(decoder: nn.Module) -> None:
    """Make the decoder follow `Tokens.routes`. A pass without them routes by itself."""
    routers = routers_of(decoder)
    for block in decoder_blocks(decoder) if routers else ():
        own = {routers.index(router): router for router in routers_of(block)}
        block.register_forward_pre_hook(partial(_hand_over, own), with_kwargs=True)


def _hand_over(routers: dict[int, Router], block: nn.Module, args: Any, kwargs: Arguments) -> tuple[Any, Arguments]:
    """Pass a block's `routes` argument to its routers. As an argument, it is there again in a recompute."""
    routes = kwargs.get("routes")
    for layer, router in routers.items():
        router.replayed = None if routes is None else routes[:, :, layer].flatten(0, 1).long()
    return args, {name: value for name, value in kwargs.items() if name != "routes"}


def expert_counts(routes: Tensor, experts: int) -> Tensor:
    """[layers, experts]: how many of the tokens in `routes` [N, layers, experts per token] each expert got."""
    layers = routes.shape[1]
    offsets = experts * torch.arange(layers, device=routes.device)[:, None]
    return (routes + offsets).flatten().bincount(minlength=layers * experts).view(layers, experts)


def load_metrics(counts: Tensor) -> Metrics:
    """How unevenly the experts are used, from their `expert_counts`."""
    if not counts.any():
        return {}
    load = counts.double() / counts.double().mean(1, keepdim=True)
    return {"expert_load_max": float(load.amax(1).mean()), "idle_expert_fraction": float((load == 0).double().mean())}
