"""For a block that chooses its experts itself, from the logits of a plain linear layer, as Jamba's does."""

import inspect
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn


class Choice(nn.Module):
    """The block's own rule as a module without weights, which can become a `Router`. Its input is the logits."""

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.rule = partial(type(block).route_tokens_to_experts, SimpleNamespace(top_k=block.top_k))

    def forward(self, logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        chosen, weights = self.rule(hidden_states=logits, router_logits=logits)  # it takes only a dtype from the first
        return logits, weights, chosen


class AsksItsChoice(nn.Module):
    """A block that leaves the choosing to its `Choice`."""

    choice: Choice

    def route_tokens_to_experts(self, hidden_states: Tensor, router_logits: Tensor) -> tuple[Tensor, Tensor]:
        _, weights, chosen = self.choice(router_logits)
        return chosen, weights


class Float32Linear(nn.Linear):
    """Gives such a block its logits."""

    def forward(self, input: Tensor) -> Tensor:
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def routes_in_the_block(block: nn.Module, router: nn.Module) -> bool:
    rule = getattr(block, "route_tokens_to_experts", None)
    if rule is None or type(router) is not nn.Linear or not hasattr(block, "top_k"):
        return False
    return list(inspect.signature(rule).parameters) == ["hidden_states", "router_logits"]
