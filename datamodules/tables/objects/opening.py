"""Which Python objects can be a data set, and what to tell the user about the others."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import datasets
import pandas

from omni.datamodules.tables.files import SPLIT_ALIASES
from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.objects.hf_datasets import DatasetRows
from omni.datamodules.tables.objects.lists import ListRows
from omni.modules.errors import OmniError, require

_KINDS = "a path, a hub name, a `datasets.Dataset`, a list of dicts or a DataFrame"


def open_rows(rows: Any, place: str, subset: str | None, split: str | None, default_split: str) -> ObjectRows:
    """The rows of an object that `check_object` accepts. `place` names it in messages."""
    check_object(rows, place)
    require(subset is None, f"{place} is not a folder or a hub name, so it has no subset `{subset}`. Remove `subset`.")
    if isinstance(rows, datasets.DatasetDict):
        return _one_split(rows, place, split, default_split)
    require(split is None, f"{place} is not a DatasetDict, so it has no split `{split}`. Remove `split`.")
    return DatasetRows(rows, place) if isinstance(rows, datasets.Dataset) else ListRows(rows, place)


def check_object(rows: Any, place: str) -> None:
    """Refuses what is not rows. It reads at most the first, and no message shows any."""
    if isinstance(rows, datasets.IterableDataset | datasets.IterableDatasetDict):
        raise OmniError(
            f"{place} is a stream, but a run needs rows by number, to shuffle them, hold some out and resume. "
            "Load the data set without `streaming=True`, or take a part, as in `list(stream.take(10_000))`."
        )
    if isinstance(rows, Mapping) and not isinstance(rows, datasets.DatasetDict):
        raise OmniError(f"{place} is a dict, and not rows. Give {_KINDS}, or `DatasetSettings(rows, ...)`.")
    if isinstance(rows, bytes) or not isinstance(rows, datasets.Dataset | pandas.DataFrame | Sequence | Mapping):
        could_be_listed = isinstance(rows, Iterable) or hasattr(rows, "__getitem__")
        listing = " If it yields dicts and comes to an end, give `list(rows)`." if could_be_listed else ""
        raise OmniError(f"{place} is of type {type(rows).__name__}. Give {_KINDS}.{listing}")
    require(len(rows), f"{place} has no rows. Give at least one.")
    if isinstance(rows, Sequence) and not isinstance(first := rows[0], Mapping):
        raise OmniError(f"{place} is a list of {type(first).__name__}, not of dicts. {_remedy_for_a_list(first)}")


def split_named(splits: Iterable[str], wanted: str) -> str | None:
    """The split with this name, or with another spelling of it, such as `dev` for `validation`."""
    names = sorted(splits, key=str, reverse=True)  # `val` before `dev`
    meant = SPLIT_ALIASES.get(wanted, wanted)
    return wanted if wanted in names else next((n for n in names if SPLIT_ALIASES.get(n, n) == meant), None)


def _one_split(splits: datasets.DatasetDict, place: str, split: str | None, default_split: str) -> ObjectRows:
    name = split_named(splits, split or default_split)
    if split is None and len(splits) == 1:
        (name,) = splits
    require(
        name is not None,
        f"{place} has no split `{split or default_split}`, only: {', '.join(map(str, splits))}. "
        f'Give one of them, as in `rows["{list(splits)[-1]}"]`.',
    )
    rows = open_rows(splits[name], place, None, None, default_split)
    rows.title = f"the split `{name}` of a DatasetDict"
    return rows


def _remedy_for_a_list(first: Any) -> str:
    as_prompts = 'For prompts, write `[{"prompt": prompt} for prompt in prompts]`.'
    as_several = 'For several data sets, name each, as in `{"a": first, "b": second}`.'
    if isinstance(first, str | list):
        return f"{as_prompts} {as_several}"
    if isinstance(first, os.PathLike | datasets.Dataset | pandas.DataFrame) or hasattr(first, "path"):
        return as_several
    return 'Write each row as {"question": ..., "answer": ...}.'
