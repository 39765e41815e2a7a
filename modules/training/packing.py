"""Which rank runs which samples, and in which micro-batches. Both follow from one cost, which `Piece` holds.

The ranks of a sharded model run each pass together, so a pass takes as long as its dearest micro-batch. Samples are cut
into pieces, from coarse to fine, and the pieces dealt to the micro-batches. The cut whose passes end first is kept.
"""

import heapq
import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from omni.modules.policy.batching import by_prefix, packed_batch, plain_batch, row_length
from omni.modules.types.samples import MicroBatch, Sample

_PASS_COST = 256  # in tokens: what a pass costs however little it holds
_PREFERENCE = 1.1  # the factor in tokens that keeping `preferred_budget` may cost
_FINER = 0.85  # from one cut to the next


class Piece(NamedTuple):
    """Samples that stay together: the tails of one shared prefix, one packed sample, or a batch of padded rows."""

    samples: tuple[Sample, ...]
    is_shared: bool
    tokens: int  # that are run, without padding
    cost: float  # time and memory, in tokens: those that are run, and what their padding is worth
    is_split: bool = False  # over a team of ranks. The cost is then that of each.


Load = list[Piece]  # of one micro-batch; empty for a rank that has nothing to do in that pass


class Plan(NamedTuple):
    """The passes over some samples. Every rank works it out alike, from their lengths alone."""

    passes: list[list[Load]]  # for each pass, the load of each rank

    @property
    def pieces(self) -> list[Piece]:
        return [piece for loads in self.passes for load in loads for piece in load]

    @property
    def slowest_cost(self) -> float:
        """What the ranks wait for: the dearest micro-batch of each pass."""
        return sum(max(map(load_cost, loads)) for loads in self.passes)

    @property
    def time(self) -> float:
        """In tokens, with what each pass costs by itself."""
        return self.slowest_cost + _PASS_COST * len(self.passes)

    def samples_of(self, rank: int) -> list[Sample]:
        return [sample for loads in self.passes for piece in loads[rank] for sample in piece.samples]


class Sharing(NamedTuple):
    """What sharing prefixes does to the tokens that are run, over all ranks."""

    tokens: int
    unshared_tokens: int  # if every sample ran alone
    ideal_tokens: int  # if the budget cut no group
    ideal_budget: int  # the least that cuts none


@dataclass(frozen=True)
class Packing:
    """The rules by which samples become micro-batches. They change time and memory, never the gradient."""

    budget: float  # on the cost of a micro-batch; a single sample may exceed it
    min_saving: float  # the factor by which sharing must cut a piece's cost to be used
    packs: bool = True  # whether every layer can be told where samples end. If not, each takes a padded row.
    padding_cost: float = 1.0  # of a token that pads a shared prefix's tails to the longest, against a real one
    preferred_budget: float = math.inf  # a lower one, which is kept unless many prefixes would have to run again

    def plan(self, samples: Sequence[Sample], ranks: int) -> Plan:
        """Which of `ranks` runs which samples, in which pass."""
        plan = self._fastest_plan(samples, ranks)
        if self.preferred_budget >= self.budget:
            return plan
        smaller = replace(self, budget=self.preferred_budget)._fastest_plan(samples, ranks)
        return smaller if smaller.slowest_cost <= _PREFERENCE * plan.slowest_cost else plan

    def micro_batch(self, load: Load) -> MicroBatch:
        """The input of one forward pass."""
        shared = [piece.samples for piece in load if piece.is_shared]
        alone = [sample for piece in load if not piece.is_shared for sample in piece.samples]
        return packed_batch(shared, alone) if shared or (self.packs and len(alone) > 1) else plain_batch(alone)

    def sharing(self, updates: Sequence[Sequence[Sample]], ranks: int) -> Sharing:
        """What sharing saves in the plans of all `updates`."""
        ideal = [piece for update in updates for piece in replace(self, budget=math.inf).plan(update, ranks).pieces]
        return Sharing(
            tokens=sum(piece.tokens for update in updates for piece in self.plan(update, ranks).pieces),
            unshared_tokens=sum(map(row_length, chain.from_iterable(updates))),
            ideal_tokens=sum(piece.tokens for piece in ideal),
            ideal_budget=math.ceil(max((piece.cost for piece in ideal if piece.is_shared), default=0)),
        )

    def _fastest_plan(self, samples: Sequence[Sample], ranks: int) -> Plan:
        """The fastest of the plans that are tried. It may cut groups, since a busy GPU comes before a shared prefix."""
        best = Plan([])
        best_time = math.inf
        for pieces in self._cuts(samples):
            if len(pieces) < min(ranks, len(samples)):
                continue
            if sum(piece.tokens for piece in pieces) / ranks >= best_time:  # and finer cuts only repeat more prefixes
                break
            plan = self._deal(pieces, ranks)
            if plan.time < best_time:
                best = plan
                best_time = plan.time
        return best

    def _cuts(self, samples: Sequence[Sample]) -> Iterator[list[Piece]]:
        """Ways to cut the samples, from as few pieces as the budget allows down to one for each sample."""
        # Neighbours of like length need little padding.
        runs = [sorted(run, key=row_length) for run in (by_prefix(samples) if self.packs else [samples])]
        limit = math.inf
        while samples:
            pieces = [piece for run in runs for piece in self._cut(run, limit)]
            yield pieces
            divisible = [self._divisible_cost(piece) for piece in pieces if len(piece.samples) > 1]
            if not divisible:
                return
            limit = min(_FINER * max(divisible), max(divisible) - 1)

    def _cut(self, ascending: Sequence[Sample], limit: float) -> Iterator[Piece]:
        """The longest pieces that fit the budget, and whose `_divisible_cost` keeps the `limit`."""
        pieces = [self._piece(ascending[0])]
        for sample in ascending[1:]:
            longer = self._piece(sample, pieces[-1])
            if longer.cost > self.budget or self._divisible_cost(longer) > limit:
                pieces.append(self._piece(sample))
            else:
                pieces[-1] = longer
        for piece in pieces:
            if not self.packs or self._is_worth_sharing(piece):
                yield piece
            else:
                yield from (Piece((sample,), False, row_length(sample), row_length(sample)) for sample in piece.samples)

    def _piece(self, longest: Sample, before: Piece | None = None) -> Piece:
        """The piece of one sample, or of those `before` and then this one. This is the cost function."""
        if before is None:
            return Piece((longest,), self.packs, row_length(longest), row_length(longest))
        samples = (*before.samples, longest)
        if not self.packs:
            return Piece(samples, False, before.tokens + row_length(longest), len(samples) * row_length(longest))
        tokens = before.tokens + longest.input_count
        padded = len(longest.prefix) + len(samples) * longest.input_count
        return Piece(samples, True, tokens, tokens + self.padding_cost * (padded - tokens))

    def _divisible_cost(self, piece: Piece) -> float:
        """Without the shared prefix, which each part of the piece would have to run."""
        return piece.cost - (len(piece.samples[0].prefix) if piece.is_shared else 0)

    def _is_worth_sharing(self, piece: Piece) -> bool:
        has_prefix = len(piece.samples[0].prefix) > 0
        return has_prefix and sum(map(row_length, piece.samples)) / piece.cost >= self.min_saving

    def _deal(self, pieces: Sequence[Piece], ranks: int) -> Plan:
        """As few passes as the budget allows. Micro-batches of like cost run at the same time."""
        dearest_first = sorted(pieces, key=lambda piece: -piece.cost)
        passes = math.ceil(len(pieces) / ranks)  # one piece in each micro-batch
        if self.packs:
            passes = 1 + bisect_left(range(1, passes), True, key=lambda n: self._fit(_even(dearest_first, n * ranks)))
        loads = sorted(_even(dearest_first, passes * ranks), key=load_cost, reverse=True)
        return Plan([loads[start : start + ranks] for start in range(0, len(loads), ranks)])

    def _fit(self, loads: Sequence[Load]) -> bool:
        return all(len(load) <= 1 or load_cost(load) <= self.budget for load in loads)


def _even(dearest_first: Sequence[Piece], count: int) -> list[Load]:
    """`count` loads of about equal cost: each piece goes to the cheapest so far."""
    loads: list[Load] = [[] for _ in range(count)]
    costs = [(0.0, index) for index in range(count)]  # a heap
    for piece in dearest_first:
        cost, index = costs[0]
        loads[index].append(piece)
        heapq.heapreplace(costs, (cost + piece.cost, index))
    return loads


def load_cost(load: Load) -> float:
    return sum(piece.cost for piece in load)
