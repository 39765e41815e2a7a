"""What shows only across rows: the lengths of each data set's prompts, and training rows that validation has too."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

from omni.app.check.findings import Findings, Kind
from omni.app.check.rows import CheckedRow

_BINS = 8
_BAR_WIDTH = 40


class Survey:
    """Takes in every checked row, reports its faults, and sums up the lengths.

    Add the validation rows first: only they are remembered. A training row that repeats one is a finding of the kind
    `overlap`.
    """

    def __init__(self, findings: Findings, context_length: int, max_new_tokens: int, overlap: Kind) -> None:
        self._findings = findings
        self._context = context_length
        self._new_tokens = max_new_tokens
        self._overlap = overlap
        self._validation: dict[bytes, str] = {}  # from a prompt's fingerprint to its row
        self._rows: Counter[str] = Counter()
        self._lengths: dict[str, Counter[int]] = {}

    def add(self, row: CheckedRow, dataset: str, is_training: bool) -> None:
        self._rows[dataset] += 1
        lengths = self._lengths.setdefault(dataset, Counter())
        if row.fault:
            kind, text = row.fault
            self._findings.add(kind, row.where, text)
            return
        lengths[row.length] += 1
        if row.length >= self._context:
            remedy = "Shorten it, or raise model.policy.context_length."
            self._findings.add(Kind.TOO_LONG, row.where, f"it has {row.length} tokens, and would be dropped. {remedy}")
        if not is_training:
            self._validation.setdefault(row.fingerprint, row.where)
        elif twin := self._validation.get(row.fingerprint):
            kind = Kind.HELD_OUT_TWICE if row.has_environment else self._overlap
            self._findings.add(kind, row.where, f"it has the prompt of {twin}. Remove one of the two.")

    def lines(self) -> Iterator[str]:
        for dataset, lengths in self._lengths.items():
            yield f"\n{dataset}: {counted(self._rows[dataset], 'row')}. Tokens, in a context of {self._context}:"
            yield from _histogram(lengths, self._context)
            if tight := sum(count for n, count in lengths.items() if 0 < self._context - n < self._new_tokens):
                yield f"  Of those that fit, {tight:,} leave less than the {self._new_tokens} tokens of max_new_tokens."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _histogram(lengths: Mapping[int, int], context_length: int) -> Iterator[str]:
    """Draws the number of prompts of each length as bars. Those that fill the context get a last bar of their own."""
    bins: dict[str, int] = {}
    if fitting := sorted(length for length in lengths if length < context_length):
        width = (fitting[-1] - fitting[0]) // _BINS + 1
        for start in range(fitting[0], fitting[-1] + 1, width):
            end = min(start + width - 1, fitting[-1])
            label = f"{start}-{end}" if end > start else str(start)
            bins[label] = sum(lengths[length] for length in fitting if start <= length <= end)
    if too_long := sum(lengths.values()) - sum(bins.values()):
        bins[f"{context_length}+"] = too_long
    for label, count in bins.items():
        bar = "#" * math.ceil(count * _BAR_WIDTH / max(bins.values()))
        yield f"  {label:>13} {count:>9,} {bar}".rstrip()
