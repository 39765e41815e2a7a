"""The order in which prompts are drawn."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

import numpy

from omni.datamodules.sources import Source
from omni.modules.types import Prompt


class Concatenation:
    def __init__(self, sources: Sequence[Source]) -> None:
        self.sources = list(sources)
        self._starts = [0, *accumulate(map(len, sources))]

    def __len__(self) -> int:
        return self._starts[-1]

    def prompt(self, index: int) -> Prompt:
        which = bisect_right(self._starts, index) - 1
        return self.sources[which].prompt(index - self._starts[which])


class Stream:
    """Epoch after epoch, without end. Its whole state is `position`, which is the same on every rank."""

    def __init__(self, rows: Concatenation, seed: int | None) -> None:
        """With `seed` None the rows keep their order."""
        self.rows, self.seed = rows, seed
        self.position = 0
        self._order: tuple[int, numpy.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, count: int) -> list[Prompt]:
        prompts = [self.rows.prompt(self._row_at(self.position + offset)) for offset in range(count)]
        self.position += count
        return prompts

    def _row_at(self, position: int) -> int:
        epoch, index = divmod(position, len(self))
        if self.seed is None:
            return index
        if self._order is None or self._order[0] != epoch:
            self._order = (epoch, numpy.random.default_rng([self.seed, epoch]).permutation(len(self)))
        return int(self._order[1][index])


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
        return [self.rows.prompt(index) for index in indices]
