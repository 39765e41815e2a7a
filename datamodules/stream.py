"""The order in which prompts are drawn."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy

from omni.datamodules.sources import Source
from omni.modules.types.prompts import Prompt


class Stream:
    """Training prompts, without end. Data sets take turns by weight, and each goes through epochs of its own.

    The whole state is `position`, which is the same on every rank. How the draws were divided into calls is not in it.
    """

    def __init__(self, sources: Sequence[Source], seed: int | None) -> None:
        """With `seed` None the rows keep their order."""
        self.sources = list(sources)
        self.seed = seed
        self.weights = [source.weight or len(source) for source in sources]
        self.position = 0
        self._orders: dict[int, tuple[int, numpy.ndarray]] = {}  # each data set's latest epoch
        self._seen: Counter[str] = Counter()  # in this process: a resumed run counts its bad rows anew

    def __len__(self) -> int:
        return sum(map(len, self.sources))

    def take(self, count: int) -> list[Prompt]:
        turns = islice(_turns(self.weights, self.position), count)
        prompts = [self.sources[which].draw(self._row_at(which, turn)) for which, turn in turns]
        self.position += count
        self._seen.update(prompt.source for prompt in prompts)
        return prompts

    def skip(self, prompt: Prompt, cause: str) -> None:
        _source_of(prompt, self.sources).bad_rows.add({prompt.id: cause}, self._seen[prompt.source])

    def _row_at(self, which: int, turn: int) -> int:
        size = len(self.sources[which])
        epoch, index = divmod(turn, size)
        if self.seed is None:
            return index
        if which not in self._orders or self._orders[which][0] != epoch:
            self._orders[which] = (epoch, numpy.random.default_rng([self.seed, epoch, which]).permutation(size))
        return int(self._orders[which][1][index])


class SinglePass:
    """The rows of some data sets, once and in order. Validation takes its prompts from it, a batch at a time."""

    def __init__(self, sources: Sequence[Source], batch: slice = slice(None)) -> None:
        self.sources = list(sources)
        self.position = 0
        self._starts = [0, *accumulate(map(len, sources))]
        self._indices = range(self._starts[-1])[batch]

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, count: int) -> list[Prompt]:
        indices = self._indices[self.position : self.position + count]
        self.position += len(indices)
        return [self.draw(index) for index in indices]

    def draw(self, index: int) -> Prompt:
        """The prompt at this place among all rows of all the data sets."""
        which = bisect_right(self._starts, index) - 1
        return self.sources[which].draw(index - self._starts[which])

    def skip(self, prompt: Prompt, cause: str) -> None:
        source = _source_of(prompt, self.sources)
        source.bad_rows.add({prompt.id: cause}, len(source))


def _source_of(prompt: Prompt, sources: Sequence[Source]) -> Source:
    return next(source for source in sources if source.name == prompt.source)


def _turns(weights: Sequence[float], position: int) -> Iterator[tuple[int, int]]:
    """For each draw from `position` on: which data set's turn it is, and how many turns that has had.

    A data set's turn k is due at (k + 1/2) / weight, so every step holds the shares as nearly as whole rows can.
    """
    # Each data set is within half a turn of its share, so all turns due before this time lie before `position`.
    start = max(position - len(weights), 0) / sum(weights)
    turns_had = [int(start * weight) for weight in weights]
    due = sorted(((turns_had[which] + 0.5) / weight, which) for which, weight in enumerate(weights))  # a heap
    drawn = sum(turns_had)
    while True:
        which = due[0][1]
        if drawn >= position:
            yield which, turns_had[which]
        drawn += 1
        turns_had[which] += 1
        heapq.heapreplace(due, ((turns_had[which] + 0.5) / weights[which], which))
