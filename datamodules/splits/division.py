"""Divides a run's data sets into training and validation rows, in keeping with what the run has done so far."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omni.datamodules.sources import Source
from omni.datamodules.splits.census import NO_KEY
from omni.datamodules.splits.held_out import HeldOut

Fingerprints = dict[str, tuple[int, str]]  # for each data set: its number of rows, and a hash of them


@dataclass(frozen=True)
class Past:
    """What a checkpoint says about the data of its run."""

    held_out: HeldOut | None = None  # None for a run of the first release, which drew these many:
    val_fraction: float = 0
    max_val_prompts: int | None = None
    fingerprints: Fingerprints = field(default_factory=dict)
    is_of_another_run: bool = False  # whose export this one starts from. It counts only if the data is the same.

    def state(self) -> dict[str, Any]:
        assert self.held_out is not None, "a division always has one"
        return {"held_out": self.held_out.state(), "fingerprints": {k: list(v) for k, v in self.fingerprints.items()}}

    @classmethod
    def from_state(cls, state: Mapping[str, Any], options: Mapping[str, Any]) -> "Past":
        """`options` are those under `data`. They matter only if the run did not store what it held out."""
        if "held_out" not in state:
            return cls(None, 0 if options["val"] else options["val_fraction"], options["max_val_prompts"])
        fingerprints = {name: (rows, digest) for name, (rows, digest) in state.get("fingerprints", {}).items()}
        is_other = state.get("is_of_another_run", False)
        return cls(HeldOut.from_state(state["held_out"]), fingerprints=fingerprints, is_of_another_run=is_other)


@dataclass(frozen=True)
class Division:
    """The rows of a run, what its checkpoints are to store about them, and what the user should be told."""

    train: list[Source]
    val: list[Source]
    past: Past
    warnings: list[str]


def divide(
    train: Sequence[Source], val: Sequence[Source], fraction: float, limit: int | None, past: Past | None = None
) -> Division:
    """Holds out `fraction` of the training rows unless there are validation sets, and cuts each of those to `limit`."""
    splits = [*(("train", source) for source in train), *(("validation", source) for source in val)]
    fingerprints = {_label(*pair): (len(pair[1].layout), pair[1].fingerprint) for pair in splits}
    warnings = _changes(past.fingerprints, fingerprints) if past else []
    if val:
        trained_on_all = Past(HeldOut(frozenset(), fraction=0), fingerprints=fingerprints)
        cut = [_cut(source, limit) for source in val]
        return Division(list(train), cut, trained_on_all, [*warnings, *_overlaps(val, train)])

    held_out = HeldOut(frozenset(), fraction)
    new = list(train) if fraction else []
    if past is not None:
        held_out = past.held_out or HeldOut.of_first_release(train, past.val_fraction, past.max_val_prompts)
        before = len(held_out.keys)
        as_given = train
        train = list(map(held_out.keyed_as_before, train))
        held_out = held_out.found_again(train) if fraction else held_out
        new = [source for source in train if fraction and past.held_out and _is_new(source, held_out, past)]
        if past.is_of_another_run and (len(new) == len(train) or not fraction):
            return divide(as_given, val, fraction, limit)
        is_lowered = fraction < held_out.fraction
        warnings += _limits_of_the_past(held_out, fraction, new)
        held_out = held_out.narrowed(train, fraction)
        if len(held_out.keys) < before and not is_lowered:
            gone = before - len(held_out.keys)
            warnings.append(f"{gone:,} of the run's {before:,} held-out questions are gone or reworded, for good.")
    for source in new:
        held_out = held_out.with_new(source, held_out.fraction or fraction, limit, is_first_start=past is None)
    held_out = held_out.with_stored(train)
    pairs = [held_out.divide(source, limit) for source in train]
    for source, (held, _) in zip(train, pairs, strict=True):
        asked = min(round(fraction * len(source)), len(source) - 1, limit or len(source))
        is_new = any(source is other for other in new)
        if asked and not len(held):
            warnings.append(_none_held_out(source, past is None))
        elif asked > len(held) and not is_new and (held_out.by_position or source.is_generated):
            warnings.append(f"`{source.name}` keeps its {len(held)} held-out rows: the others may be trained on.")
    held_sets = [held for held, _ in pairs if len(held)]
    return Division([rest for _, rest in pairs], held_sets, Past(held_out, fingerprints=fingerprints), warnings)


def _label(split: str, source: Source) -> str:
    return f"`{source.name}` ({split})"


def _cut(source: Source, limit: int | None) -> Source:
    """The same random rows in every run, whatever its seed."""
    count = min(len(source), limit or len(source))
    return replace(source, rows=sorted(random.Random(0).sample(source.rows, count)))


def _is_new(source: Source, held_out: HeldOut, past: Past) -> bool:
    """Whether the run has met this data set neither under its name nor, by its held-out rows, under another."""
    return _label("train", source) not in past.fingerprints and held_out.keys.isdisjoint(held_out.keys_of(source))


def _changes(before: Fingerprints, now: Fingerprints) -> list[str]:
    warnings = []
    for label, (rows, digest) in now.items():
        if label in before and before[label] != (rows, digest):
            size = f"It had {before[label][0]:,} rows, and has {rows:,}."
            size = "Rows were edited or moved, or other columns are read." if rows == before[label][0] else size
            is_training = label.endswith("train)")
            outcome = "No row that the run may have trained on is held out." if is_training else ""
            outcome = outcome or "Its figures may not compare with earlier ones."
            warnings.append(f"The data set {label} has changed since the checkpoint. {size} {outcome}")
    return warnings


def _limits_of_the_past(held_out: HeldOut, fraction: float, new: Sequence[Source]) -> list[str]:
    warnings = []
    if fraction > held_out.fraction > 0:
        warnings.append(
            f"data.val_fraction is {fraction:g}, but the run keeps the {held_out.fraction:g} that it held out, since "
            "it may have trained on all other rows. For more, give other rows as data.val."
        )
    for source in new:
        warnings.append(
            f"`{source.name}` is new to the run. Its held-out rows are unseen only if the earlier data lacked them."
        )
    return warnings


def _none_held_out(source: Source, is_first_start: bool) -> str:
    cause = "all its rows ask the same" if is_first_start else "the run may have trained on all of them"
    return f"No row of `{source.name}` is held out, since {cause}. To validate, give other rows as data.val."


def _overlaps(val: Sequence[Source], train: Sequence[Source]) -> list[str]:
    first_rows = {source.layout.where(0) for source in train}  # equal for two data sets that read the same file
    trained = {key for source in train for key in source.census.keys} - {NO_KEY}
    warnings = []
    for source in val:
        if source.layout.where(0) in first_rows:
            warnings.append(f"The validation set `{source.name}` is also training data, so nothing is held out.")
        elif count := sum(key in trained for key in source.census.keys):
            warnings.append(
                f"{count:,} of the {len(source):,} validation rows of `{source.name}` repeat a training row. "
                "`omni check` lists them."
            )
    return warnings
