"""The two ends of a pass that a team of ranks shares: each rank's part of the input, and the way of the results.

Every rank of the team has the whole micro-batch in host memory. Shapes are those of `distributed/context.py`.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from omni.modules.distributed.context import Split
from omni.modules.policy.head import Comparison
from omni.modules.types import Arguments
from omni.modules.types.rollouts import Media
from omni.modules.types.samples import Tokens


def cut_tokens(tokens: Tokens, split: Split) -> Tokens:
    """This rank's part of `tokens`. Its `media` are left to `cut_features`, since a border may run through one."""
    return Tokens(
        ids=split.own(tokens.ids),
        positions=split.own(tokens.positions, dim=2),
        is_media=split.own(tokens.is_media),
        media=(),
        routes=None if tokens.routes is None else split.own(tokens.routes),
    )


def cut_features(tokens: Tokens, split: Split, features_of: Callable[[Media], Tensor]) -> list[Tensor]:
    """The features of this rank's media tokens, in their order. Media that lie on other ranks are not asked for."""
    numbers = tokens.is_media.flatten().cumsum(0).view_as(tokens.is_media) - 1  # among all features of the batch
    own = split.own(numbers)[split.own(tokens.is_media)]
    pieces = []
    start = 0
    for media in tokens.media:
        assert media.features is not None
        end = start + len(media.features)
        rows = own[(own >= start) & (own < end)] - start
        if len(rows):
            pieces.append(features_of(media)[int(rows[0]) : int(rows[-1]) + 1])  # a medium lies within one row
        start = end
    return pieces


def cut_inputs(inputs: Arguments, tokens: Tokens, split: Split) -> Arguments:
    """A family's `decoder_inputs`, with this rank's part of each tensor that has an entry for every token."""
    return {
        name: split.own(value) if isinstance(value, Tensor) and value.shape[:2] == tokens.ids.shape else value
        for name, value in inputs.items()
    }


def whole_routes(routes: Tensor, split: Split) -> Tensor:
    """The routes [B * P, layers, experts per token] of all ranks as [B * L, ...], on the first. Others get none."""
    team = split.team
    by_token = routes.unflatten(0, (-1, split.part_length)).transpose(0, 1).contiguous()
    as_bytes = team.to_first(by_token.view(torch.uint8), [split.part_length] * team.size)  # NCCL has no int16
    return as_bytes.view(routes.dtype)[: split.length].transpose(0, 1).flatten(0, 1)


class DealtTargets:
    """Deals a micro-batch's targets evenly to a team, for the output head. A long prompt leaves them all on one rank.

    Args:
        predictors: [R], the place of each target's predictor among the B * L tokens.
        split: How the tokens lie.
    """

    def __init__(self, predictors: Tensor, split: Split) -> None:
        self._team = split.team
        self._part_length = split.part_length
        self._rows = predictors // split.length
        self._columns = predictors % split.length
        self._holders = (self._columns // split.part_length).tensor_split(split.team.size)  # by the rank that scores
        self._counts = [len(holders) for holders in self._holders]
        start = sum(self._counts[: split.team.index])
        self.own = slice(start, start + self._counts[split.team.index])  # the targets that this rank scores

    def states(self, hidden: Tensor) -> Tensor:
        """From this rank's final hidden states [B, P, width], those that predict its `own` targets."""
        index = self._team.index
        is_held = torch.cat(self._holders) == index
        places = self._rows[is_held] * self._part_length + self._columns[is_held] % self._part_length
        held = hidden.flatten(0, 1)[places.to(hidden.device)]
        sent = [int((holders == index).sum()) for holders in self._holders]
        sources = self._holders[index]
        arrived = self._team.exchange(held, sent, sources.bincount(minlength=self._team.size).tolist())
        return arrived[sources.argsort(stable=True).argsort().to(hidden.device)]

    def comparison(self, of_all: Comparison) -> Comparison:
        """The same comparison, for a head that sees only this rank's `own` targets."""
        return _Shifted(of_all, self.own.start, of_all.size, of_all.chunk_divisor)

    def to_first(self, values: Tensor) -> Tensor:
        """From a row for each of its `own` targets, the rows of all on the first rank. The others get none."""
        return self._team.to_first(values, self._counts)


@dataclass
class _Shifted:
    """A `Comparison` whose rows are counted from `start`."""

    of_all: Comparison
    start: int
    size: int
    chunk_divisor: int

    def values(self, rows: slice, logits: Tensor) -> Tensor:
        return self.of_all.values(self._among_all(rows), logits)

    def gradient(self, rows: slice, logits: Tensor) -> Tensor:
        return self.of_all.gradient(self._among_all(rows), logits)

    def _among_all(self, rows: slice) -> slice:
        return slice(self.start + rows.start, self.start + rows.stop)
