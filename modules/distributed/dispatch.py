"""Takes each token to the experts that it has chosen, on this rank or another, and brings their answers back.

Shapes: T tokens of width W, each with K choices. A row is one choice: a copy of a token on its way to one expert.
"""

from typing import Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed._functional_collectives import all_to_all_single


class Dispatch:
    """The way of one layer's tokens. It sorts once, and every row keeps the dtype of its token.

    Args:
        chosen: [T, K], the experts of each token.
        experts: How many the layer has, over all ranks.
        group: The ranks that share them out, each a consecutive run. All must then make the same calls.
    """

    def __init__(self, chosen: Tensor, experts: int, group: ProcessGroup | None = None) -> None:
        choices = chosen.flatten()
        self._group = group
        self._choices_per_token = chosen.shape[1]
        self._order = choices.argsort(stable=True)  # by expert, and so also by rank
        self._places = _inverse(self._order)
        # How many rows each expert of this rank gets. `bincount` would make the host wait for the GPU.
        self.counts = choices.new_zeros(experts).scatter_add_(0, choices, torch.ones_like(choices))
        if group is None:
            return
        sent = self.counts.view(group.size(), -1)
        received = torch.empty_like(sent)
        torch.distributed.all_to_all_single(received, sent, group=group)
        self._sent, self._received = torch.stack([sent.sum(1), received.sum(1)]).tolist()  # the layer's only wait
        self._arrivals = _by_expert(received, sum(self._received))
        self._departures = _inverse(self._arrivals)
        self.counts = received.sum(0)

    def to_experts(self, tokens: Tensor) -> Tensor:
        """[T, W] to the rows of this rank's experts: the first one's `counts`, then the next one's."""
        rows = _Reordered.apply(tokens, self._order // self._choices_per_token, self._places)
        if self._group is None:
            return rows
        rows = all_to_all_single(rows, self._received, self._sent, self._group)
        return _Reordered.apply(rows, self._arrivals, self._departures)

    def from_experts(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The experts' answers to [T, W]: for each token, their sum under its `weights` [T, K]."""
        if self._group is not None:
            rows = _Reordered.apply(rows, self._departures, self._arrivals)
            rows = all_to_all_single(rows, self._sent, self._received, self._group)
        answers = _Reordered.apply(rows, self._places, self._order).unflatten(0, weights.shape)
        # A product adds in float32 without ever storing that. FSDP warns of a result that is a view.
        return torch.bmm(weights.to(answers.dtype)[:, None], answers).squeeze(1).clone()


class _Reordered(torch.autograd.Function):
    """`rows[index]`, where every row is taken equally often. `places` lists where each one's copies land.

    So the backward pass is a lookup too. That of plain indexing adds atomically: slowly, and in no fixed order.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, index: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.count = len(rows)
        return rows.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (places,) = ctx.saved_tensors
        copies = grad.index_select(0, places)
        return copies if len(copies) == ctx.count else copies.unflatten(0, (ctx.count, -1)).sum(1), None, None


def _inverse(permutation: Tensor) -> Tensor:
    return torch.empty_like(permutation).scatter_(0, permutation, _indices(len(permutation), permutation))


def _by_expert(counts: Tensor, total: int) -> Tensor:
    """The order that groups rows by expert, if they come rank by rank in runs of `counts` [ranks, experts]."""
    starts = _starts(counts.flatten()).view_as(counts).T.flatten()
    lengths = counts.T.flatten()
    return (starts - _starts(lengths)).repeat_interleave(lengths, output_size=total) + _indices(total, counts)


def _starts(lengths: Tensor) -> Tensor:
    return lengths.cumsum(0) - lengths


def _indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, device=like.device)
