"""What a check has found, and how it is shown."""

from collections import Counter
from collections.abc import Iterator, Mapping
from enum import Enum

_MAX_GROUPS = 200
_BINS, _BAR_WIDTH = 8, 40


class Kind(Enum):
    """A heading, and whether what stands under it is an error."""

    UNAVAILABLE = ("Models and data sets that cannot be loaded", True)
    UNREADABLE = ("Rows that cannot be read", True)
    UNENCODABLE = ("Rows whose media or text the model cannot be given", True)
    TOO_LONG = ("Prompts that fill the context", True)
    OVERLAP = ("Training rows that are also in validation", True)
    UNREWARDED = ("Answers that their reward does not accept", True)
    ENGINE = ("Engine and trainer", True)
    UNCACHED = ("Not in the cache", False)
    HELD_OUT_TWICE = ("Training rows that repeat a held-out row", False)
    UNPROVEN = ("Rewards that could not be confirmed", False)


class Findings:
    """Counts all, and keeps the first `shown` with each remedy, so that a common fault does not hide a rare one."""

    def __init__(self, shown: int) -> None:
        self._shown = shown
        self._counts: Counter[tuple[Kind, str]] = Counter()
        self._kept: dict[tuple[Kind, str], list[str]] = {}

    def add(self, kind: Kind, where: str, text: str) -> None:
        group = (kind, text.rpartition(". ")[2])
        if group not in self._counts and len(self._counts) >= _MAX_GROUPS:
            group = (kind, "")
        self._counts[group] += 1
        if self._counts[group] <= self._shown:
            self._kept.setdefault(group, []).append(f"{where}: {text}")

    def count(self, errors: bool) -> int:
        return sum(count for (kind, _), count in self._counts.items() if kind.value[1] == errors)

    def lines(self) -> Iterator[str]:
        for kind in Kind:
            heading, is_error = kind.value
            if groups := {group: count for group, count in self._counts.items() if group[0] is kind}:
                yield f"\n{'ERROR' if is_error else 'WARNING'}: {heading} ({sum(groups.values()):,})"
            for group, count in groups.items():
                yield from (f"  {text}" for text in self._kept[group])
                if count > self._shown:
                    yield f"  ... and {count - self._shown:,} more like this; --show N lists them."


def histogram(lengths: Mapping[int, int], context_length: int) -> Iterator[str]:
    """`lengths` holds the number of prompts of each length."""
    bins: dict[str, int] = {}
    if fitting := [length for length in lengths if length < context_length]:
        low, high = min(fitting), max(fitting)
        width = (high - low) // _BINS + 1
        for start in range(low, high + 1, width):
            end = min(start + width - 1, high)
            label = f"{start}-{end}" if end > start else str(start)
            bins[label] = sum(lengths[length] for length in fitting if start <= length <= end)
    if too_long := sum(lengths.values()) - sum(bins.values()):
        bins[f"{context_length}+"] = too_long
    for label, count in bins.items():
        yield f"  {label:>13} {count:>9,} {'#' * -(-count * _BAR_WIDTH // max(bins.values()))}".rstrip()
