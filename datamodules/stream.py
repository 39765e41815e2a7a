"""The order in which prompts are drawn."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice

import numpy

from omni.datamodules.sources import Source
from omni.modules.types.prompts import Prompt


class Concatenation:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = list(sources)
        self._starts = [0, *accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def draw(self, index: int) -> Prompt:
        which = bisect_right(self._starts, index) - 1
        return self.sources[which].draw(index - self._starts[which])


class Stream:
    """Prompts without end. Data sets take turns by weight, and each goes through epochs of its own.

    The whole state is `position`, which is the same on every rank. How the draws were divided into calls is not in it.
    """

    def __init__(self, sources: Sequence[Source], seed: int | None) -> None:
        """With `seed` None the rows keep their order."""
        self.sources, self.seed = list(sources), seed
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


def _source_of(prompt: Prompt, sources: Sequence[Source]) -> Source:
    return next(source for source in sources if source.name == prompt.source)


def _turns(weights: Sequence[float], position: int) -> Iterator[tuple[int, int]]:
    """For each draw from `position` on: which data set's turn it is, and how many turns that has had.

    A data set's turn k is due at (k + 1/2) / weight, so every step holds the shares as nearly as whole rows can.
    """
    # No data set is further than this behind its share, so the earlier draws need no replay.
    had = [max(int(position * weight / sum(weights)) - len(weights), 0) for weight in weights]
    while True:
        which = min(range(len(weights)), key=lambda index: (had[index] + 0.5) / weights[index])
        if sum(had) >= position:
            yield which, had[which]
        had[which] += 1


class Slice:
    """Some rows, once."""

    def __init__(self, rows: Concatenation, indices: range) -> None:
        self.rows, self._indices = rows, indices
        self._taken = 0

    def __len__(self) -> int:
        return len(self._indices)

    def take(self, count: int) -> list[Prompt]:
        indices = self._indices[self._taken : self._taken + count]
        self._taken += len(indices)
        return [self.rows.draw(index) for index in indices]

    def skip(self, prompt: Prompt, cause: str) -> None:
        source = _source_of(prompt, self.rows.sources)
        source.bad_rows.add({prompt.id: cause}, len(source))
