"""Which rows a run without `data.val` holds out, such that no later edit makes it validate on what it trained on.

A new run holds out the rows whose content key lies in the lowest `val_fraction` of the range, so a row's side depends
on that row alone. It then stores their keys, and never validates on any other row.
"""

import math
import random
from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any

import numpy

from omni.datamodules.layouts.base import Layout, TableLayout
from omni.datamodules.sources import Source
from omni.datamodules.splits.census import KEY_RANGE, NO_KEY, key_of
from omni.modules.errors import require

_KEY_DIGITS = 16


@dataclass(frozen=True)
class HeldOut:
    """The rows that a run has never trained on, and may validate on."""

    keys: frozenset[int]
    fraction: float  # the lowest `val_fraction` that the run has had
    # The first release drew row numbers. Its runs keep them, and train on all other rows, also on a twin of one.
    by_position: bool = False
    by_name: bool = False  # its keys then also hold the data set's name, if the run has several
    # Hashes of the same rows as they are stored. They find them again if other options give the rows other keys.
    stored: frozenset[int] = frozenset()
    # By data set, the columns for an environment's `reset` that the keys depend on. They outlast that environment.
    setup_columns: Mapping[str, list[str]] = field(default_factory=dict)

    def state(self) -> dict[str, Any]:
        state = vars(self) | {"keys": _packed(self.keys), "stored": _packed(self.stored)}
        return {key: value for key, value in state.items() if value or key != "setup_columns"}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "HeldOut":
        keys = _unpacked(state["keys"])
        stored = _unpacked(state["stored"])
        columns = state.get("setup_columns", {})
        return cls(keys, state["fraction"], state["by_position"], state["by_name"], stored, columns)

    @classmethod
    def of_first_release(cls, sources: Sequence[Source], fraction: float, limit: int | None) -> "HeldOut":
        """What a run held out that began before rows were chosen by content."""
        chosen = cls(frozenset(), fraction, by_position=True, by_name=len(sources) > 1)
        keys = []
        for source in sources if fraction else ():
            all_keys = chosen.keys_of(source)
            keys += [all_keys[row] for row in _drawn_rows(source, fraction, limit)]
        return replace(chosen, keys=frozenset(keys))

    def with_new(self, source: Source, fraction: float, limit: int | None, is_first_start: bool) -> "HeldOut":
        """Also holds out a share of a data set that the run has not met before."""
        keys = self.keys_of(source)
        if source.is_generated:  # which nobody can edit
            return replace(self, keys=self.keys | {keys[row] for row in _drawn_rows(source, fraction, limit)})
        rows = _indices(source)
        readable = rows[numpy.asarray(source.census.keys)[rows] != NO_KEY]
        distinct = numpy.unique(numpy.asarray(keys, numpy.uint64)[readable])
        count = int(_are_low(distinct, fraction).sum())
        # By chance, a small set may have no key that low. Later, a row with a higher one may have been trained on.
        if is_first_start and round(fraction * len(source)) > 0:
            count = max(count, 1)
        return replace(self, keys=self.keys | set(distinct[: max(min(count, len(distinct) - 1), 0)].tolist()))

    def keyed_as_before(self, source: Source) -> Source:
        """The data set with the keys that its rows had in the run, whatever its environment is now."""
        columns = self.setup_columns.get(source.name)
        return source.told_apart(columns) if columns else source

    def found_again(self, sources: Sequence[Source]) -> "HeldOut":
        """With the keys that held-out rows have now, if `columns` or a processor reads them in another way."""
        if not self.stored or self._present_in(sources) == self.keys:
            return self
        held: set[int] = set()
        others: set[int] = set()
        for source in (source for source in sources if not source.is_generated):
            for row in source.rows:
                (held if _stored_key(source.layout, row) in self.stored else others).add(source.census.keys[row])
        return replace(self, keys=self.keys | (held - others - {NO_KEY}))

    def with_stored(self, sources: Sequence[Source]) -> "HeldOut":
        """Ready for a later `keyed_as_before` and `found_again`."""
        stored: set[int] = set()
        for source in sources if self.keys and not self.by_position else ():
            if isinstance(source.layout, TableLayout):
                rows = _indices(source)
                stored.update(_stored_keys(source.layout, rows[self._holds(source.census.keys)[rows]].tolist()))
        columns = {source.name: list(source.setup_columns) for source in sources if source.setup_columns}
        return replace(self, stored=frozenset(stored), setup_columns=columns)

    def narrowed(self, sources: Sequence[Source], fraction: float) -> "HeldOut":
        """Without the rows that a lower fraction gives to training, and those that are gone.

        One that is gone may have been edited, and be trained on in its new form.
        """
        keys = self._present_in(sources if fraction else [])
        if 0 < fraction < self.fraction:
            keys = frozenset(sorted(keys)[: max(round(len(keys) * fraction / self.fraction), 1)])
        return replace(self, keys=keys, fraction=min(fraction, self.fraction))

    def divide(self, source: Source, limit: int | None) -> tuple[Source, Source]:
        """The rows to validate on, at most `limit`, and the rows to train on."""
        if not self.keys and not self.fraction:
            return replace(source, rows=[]), source
        keys = self.keys_of(source)
        rows = _indices(source)
        is_held = self._holds(keys)[rows]
        rest = rows[~is_held]
        require(len(rest), f"Every row of `{source.name}` is held out. Add rows, or set data.val_fraction to 0.")
        if not (self.by_position or source.is_generated):
            # A new row with a low key would be held out by another run, which may start from this one's weights.
            high = rest[~_are_low(numpy.asarray(keys)[rest], self.fraction)]
            rest = high if len(high) else rest
        held = sorted(sorted(rows[is_held].tolist(), key=keys.__getitem__)[:limit])
        return replace(source, rows=held), replace(source, rows=array("q", rest.tobytes()))

    def keys_of(self, source: Source) -> Sequence[int]:
        """The key of each row of the data set."""
        if source.is_generated:
            return [key_of(source.layout.where(row).encode()) for row in range(len(source.layout))]
        if not self.by_position:
            return source.census.keys
        seen: Counter[int] = Counter()
        name = source.name if self.by_name else ""
        keys = []
        for key in source.census.keys:
            keys.append(key_of(f"{name} {key} {seen[key]}".encode()))
            seen[key] += 1
        return keys

    def _holds(self, keys: Sequence[int]) -> numpy.ndarray:
        """For each key, whether it is held out."""
        return numpy.fromiter(map(self.keys.__contains__, keys), bool, len(keys))

    def _present_in(self, sources: Sequence[Source]) -> frozenset[int]:
        """The held-out keys that some row has."""
        return self.keys.intersection(chain.from_iterable(map(self.keys_of, sources)))


def _indices(source: Source) -> numpy.ndarray:
    return numpy.fromiter(source.rows, numpy.int64, len(source))


def _are_low(keys: numpy.ndarray, fraction: float) -> numpy.ndarray:
    """The bound is a whole number, since numpy would round the keys to compare them with a float."""
    return keys < math.ceil(fraction * KEY_RANGE)


def _stored_keys(layout: TableLayout, rows: list[int]) -> list[int]:
    return layout.table.remembered(("stored keys", rows), lambda: [_stored_key(layout, row) for row in rows])


def _stored_key(layout: Layout, row: int) -> int:
    assert isinstance(layout, TableLayout)
    return key_of(layout.table.as_text(layout.table.as_stored(row)).encode(errors="replace"))


def _packed(keys: frozenset[int]) -> str:
    return "".join(f"{key:0{_KEY_DIGITS}x}" for key in sorted(keys))


def _unpacked(text: str) -> frozenset[int]:
    return frozenset(int(text[start : start + _KEY_DIGITS], 16) for start in range(0, len(text), _KEY_DIGITS))


def _drawn_rows(source: Source, fraction: float, limit: int | None) -> list[int]:
    total = len(source.layout)
    count = min(round(fraction * total), total - 1, limit or total)
    return random.Random(0).sample(range(total), count)
