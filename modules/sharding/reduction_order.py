"""Makes every rank finish its gradients in the same order.

ZeRO puts gradients into a bucket as they become ready, and adds the ranks' buckets by position. That order follows the
graph, which differs between a shared prompt and a plain one, or with and without media for a trained tower. Autograd
runs later nodes first, so a node that is made before a weight's first use decides when its gradient is ready.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def fix_reduction_order(policy: nn.Module, blocks: Sequence[nn.Module], orders_blocks: bool) -> None:
    """Hook anchors into every forward pass. Stage 3 needs no `orders_blocks`: it orders a block's weights itself."""
    anchors: list[Tensor] | None = None  # None outside a forward pass, as when a block is recomputed

    def add_anchors(weights: Sequence[nn.Parameter], *_: Any) -> None:
        if anchors is not None:
            anchors.extend(_Anchor.apply(weight) for weight in weights)

    def begin(*_: Any) -> None:
        nonlocal anchors
        anchors = [] if torch.is_grad_enabled() else None
        add_anchors(outer)

    def end(_module: nn.Module, _inputs: Any, logprobs: Tensor) -> Tensor:
        nonlocal anchors
        made = anchors
        anchors = None
        return logprobs + torch.stack(made).sum() if made else logprobs

    in_blocks = {weight for block in blocks for weight in block.parameters()}
    outer = [weight for weight in policy.parameters() if weight.requires_grad and weight not in in_blocks]
    policy.register_forward_pre_hook(begin)
    policy.register_forward_hook(end)
    for block in blocks if orders_blocks else ():
        block.register_forward_pre_hook(partial(add_anchors, [w for w in block.parameters() if w.requires_grad]))


class _Anchor(torch.autograd.Function):
    """A zero that depends on a weight, and so puts a node for it into the graph."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor) -> Tensor:
        ctx.shape = weight.shape
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return torch.zeros_like(grad).expand(ctx.shape)
