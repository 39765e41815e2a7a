"""Which rank runs which samples, and in which micro-batches. Both follow from one count of the tokens that are run.

A group is cut into chunks that fit the token budget. Each chunk runs its prefix once if that saves enough, and
otherwise once for every sample.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple

from omni.modules.policy.batching import by_prefix, plain_batch, row_length, shared_batch
from omni.modules.types.samples import MicroBatch, Sample

# The search for a better split ends once it cannot save the slowest rank more than either of these.
_NEGLIGIBLE_TOKENS = 256
_NEGLIGIBLE_SHARE = 0.01

Load = Callable[[int, int], int]  # the tokens of a rank that gets the samples from one index up to another


class Sharing(NamedTuple):
    """What sharing prefixes does to the tokens that are run, over all ranks."""

    tokens: int
    unshared_tokens: int  # if every sample ran alone
    ideal_tokens: int  # if the budget cut no group
    ideal_budget: int  # the least that cuts none


@dataclass(frozen=True)
class Packing:
    """The rules by which samples become micro-batches. They change time and memory, never the gradient."""

    budget: float  # tokens in a micro-batch, padding included; a single sample may exceed it
    min_saving: float  # the factor by which sharing must cut a chunk's tokens to be used

    def micro_batches(self, samples: Sequence[Sample]) -> list[MicroBatch]:
        """One rank's forward passes. A shared chunk is never cut again, which would repeat its prefix."""
        chunks, plain = self._divide(samples)
        shared: list[list[Sample]] = []
        for chunk in chunks:
            if shared and _padded_shared([*shared[-1], *chunk]) <= self.budget:
                shared[-1] += chunk
            else:
                shared.append(chunk)
        return [*map(shared_batch, shared), *map(plain_batch, plain)]

    def load(self, samples: Sequence[Sample]) -> int:
        """How many tokens the `micro_batches` of these samples hold, with their padding."""
        chunks, plain = self._divide(samples)
        return sum(map(_shared_tokens, chunks)) + sum(len(rows) * row_length(rows[-1]) for rows in plain)

    def tokens(self, samples: Sequence[Sample]) -> int:
        """Likewise, but without padding."""
        chunks, plain = self._divide(samples)
        return sum(map(_shared_tokens, chunks)) + sum(map(_unshared_tokens, plain))

    def split(self, samples: Sequence[Sample], ranks: int) -> list[list[Sample]]:
        """Consecutive samples for each rank, such that the slowest has a low `load`. Their borders may cut groups."""
        if ranks == 1:
            return [list(samples)]
        load = cache(lambda start, end: self.load(samples[start:end]))
        best = _even_borders([len(sample.prefix) + len(sample.tail) for sample in samples], ranks)
        # Bisect for the lowest limit on a rank's load under which the ranks still take all samples.
        low = self.tokens(samples) // ranks
        high = max(load(start, end) for start, end in pairwise(best))
        while high - low > max(_NEGLIGIBLE_TOKENS, _NEGLIGIBLE_SHARE * high):
            limit = (low + high) // 2
            borders = _borders_within(limit, load, len(samples), ranks)
            if borders[-1] == len(samples):
                best = borders
                high = limit
            else:
                low = limit
        return [list(samples[start:end]) for start, end in pairwise(best)]

    def sharing(self, updates: Sequence[Sequence[Sample]], ranks: int) -> Sharing:
        """What sharing saves when each of `updates` is split over the ranks."""
        groups = [group for update in updates for share in self.split(update, ranks) for group in by_prefix(share)]
        unlimited = replace(self, budget=math.inf)
        return Sharing(
            tokens=sum(map(self.tokens, groups)),
            unshared_tokens=sum(map(_unshared_tokens, groups)),
            ideal_tokens=sum(map(unlimited.tokens, groups)),
            ideal_budget=max(map(_padded_shared, filter(self._is_shared, groups)), default=0),
        )

    def _divide(self, samples: Sequence[Sample]) -> tuple[list[list[Sample]], list[list[Sample]]]:
        """The chunks that share their prefix, and the other samples as batches of rows, each with its longest last."""
        chunks = [(chunk, self._is_shared(chunk)) for group in by_prefix(samples) for chunk in self._chunks(group)]
        alone = [sample for chunk, is_shared in chunks if not is_shared for sample in chunk]
        plain = self._cut(sorted(alone, key=row_length), lambda count, longest: count * row_length(longest))
        return [chunk for chunk, is_shared in chunks if is_shared], list(plain)

    def _chunks(self, group: Sequence[Sample]) -> Iterator[list[Sample]]:
        by_length = sorted(group, key=row_length)  # neighbours of like length need little padding
        return self._cut(by_length, lambda count, longest: len(longest.prefix) + count * longest.input_count)

    def _cut(self, ascending: Sequence[Sample], size: Callable[[int, Sample], int]) -> Iterator[list[Sample]]:
        """Runs that fit the budget. `size` gives the tokens of a run from its length and its longest sample."""
        run: list[Sample] = []
        for sample in ascending:
            if run and size(len(run) + 1, sample) > self.budget:
                yield run
                run = []
            run.append(sample)
        if run:
            yield run

    def _is_shared(self, chunk: Sequence[Sample]) -> bool:
        return len(chunk[0].prefix) > 0 and _unshared_tokens(chunk) / _shared_tokens(chunk) >= self.min_saving


def _even_borders(lengths: Sequence[int], ranks: int) -> list[int]:
    """Borders between runs of about equal total length. This is the right split where nothing is shared."""
    borders = [0]
    remaining = sum(lengths)
    for ranks_left in range(ranks, 0, -1):
        start = borders[-1]
        end = start
        taken = 0
        last = _last_border(start, len(lengths), ranks_left)
        while end < last and (end == start or taken + lengths[end] / 2 <= remaining / ranks_left):
            taken += lengths[end]
            end += 1
        borders.append(end)
        remaining -= taken
    return borders


def _borders_within(limit: int, load: Load, count: int, ranks: int) -> list[int]:
    """Each rank in turn takes as many samples as `limit` allows. The last border tells how many were placed."""
    borders = [0]
    for ranks_left in range(ranks, 0, -1):
        start = borders[-1]
        last = _last_border(start, count, ranks_left)
        reach = 1  # doubled until it is too far, so that no load is counted of many more samples than fit
        while start + reach < last and load(start, start + reach) <= limit:
            reach *= 2
        ends = range(start + 1, min(start + reach, last) + 1)
        borders.append(start + bisect_right(ends, limit, key=partial(load, start)))
    return borders


def _last_border(start: int, count: int, ranks_left: int) -> int:
    """How far a rank's samples may reach, so that each later rank has one: a busy GPU comes before a shared prefix."""
    return max(count - ranks_left + 1, min(start + 1, count))


def _unshared_tokens(samples: Sequence[Sample]) -> int:
    return sum(map(row_length, samples))


def _shared_tokens(chunk: Sequence[Sample]) -> int:
    return len(chunk[0].prefix) + sum(sample.input_count for sample in chunk)


def _padded_shared(samples: Sequence[Sample]) -> int:
    """Attention and Mamba layers pad the tails of a prefix to the longest."""
    groups = by_prefix(samples)
    return sum(len(group[0].prefix) + len(group) * max(sample.input_count for sample in group) for group in groups)
