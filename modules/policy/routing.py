"""Records which experts Nemotron's routers choose, and makes them choose given ones."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from omni.modules.families.transformers_compat import Float32Router
from omni.modules.policy.policy import Policy
from omni.modules.types import Arguments, Metrics

RouterOutput = tuple[Tensor, Tensor, Tensor]  # for each token: logits, the chosen experts' weights, and their indices


def moe_layers(config: Any) -> list[int]:
    """Which of a Nemotron's layers have experts. Other models have none that this file knows."""
    text = config.get_text_config()
    kinds = text.layers_block_type if text.model_type == "nemotron_h" else []
    return [index for index, kind in enumerate(kinds) if kind == "moe"]


def routes_dtype(experts: int) -> torch.dtype:
    """Every rank holds the routes of a whole step: 138 numbers a token at full size."""
    return torch.uint8 if experts <= 256 else torch.int16


def routers_of(module: nn.Module) -> list[Float32Router]:
    return [part for part in module.modules() if isinstance(part, Float32Router)]


def with_routes(routers: Sequence[Float32Router], run: Callable[[], Tensor]) -> tuple[Tensor, Tensor]:
    """The result of one forward pass, and the experts that it used: [B * L, layers, experts per token]."""
    chosen: list[Tensor] = []
    dtype = routes_dtype(routers[0].num_experts)
    # Added last, these hooks see replayed routes. They are gone before a backward pass recomputes anything.
    hooks = [router.register_forward_hook(lambda _, __, out: chosen.append(out[2].to(dtype))) for router in routers]
    try:
        return run(), torch.stack(chosen, dim=1)
    finally:
        for hook in hooks:
            hook.remove()


def enable_replay(policy: Policy) -> None:
    """Make the decoder follow `Tokens.routes`. A pass without them routes by itself, as before."""
    routers = routers_of(policy.decoder)
    if hasattr(routers[0], "replayed"):
        return
    for block in policy.decoder.layers:
        layers = {routers.index(router): router for router in routers_of(block)}
        block.register_forward_pre_hook(partial(_hand_over, layers), with_kwargs=True)
    for router in routers:
        router.replayed = None
        router.register_forward_hook(_replay)


def _hand_over(routers: dict[int, Any], block: nn.Module, args: Any, kwargs: Arguments) -> tuple[Any, Arguments]:
    """Routes come as an argument of the block, so an activation recompute brings those of its own pass."""
    routes = kwargs.get("routes")
    for layer, router in routers.items():
        router.replayed = None if routes is None else routes[:, :, layer].flatten(0, 1).long()
    return args, {name: value for name, value in kwargs.items() if name != "routes"}


def _replay(router: Any, args: Any, output: RouterOutput) -> RouterOutput:
    """Only the choice is given. Its weights come from the live logits, so the router still learns."""
    logits, chosen, router.replayed = output[0], router.replayed, None
    if chosen is None:
        return output
    weights = logits.sigmoid().gather(1, chosen)
    if router.norm_topk_prob:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return logits, weights * router.routed_scaling_factor, chosen


def expert_counts(routes: Tensor, experts: int) -> Tensor:
    """[layers, experts]: how many of the tokens in `routes` [N, layers, experts per token] each expert got."""
    layers = routes.shape[1]
    offsets = experts * torch.arange(layers, device=routes.device)[:, None]
    return (routes + offsets).flatten().bincount(minlength=layers * experts).view(layers, experts)


def load_metrics(counts: Tensor) -> Metrics:
    if not counts.any():
        return {}
    load = counts.double() / counts.double().mean(1, keepdim=True)
    return {"expert_load_max": float(load.amax(1).mean()), "idle_expert_fraction": float((load == 0).double().mean())}
