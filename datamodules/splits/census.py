"""Reads every row of a data set once, before the model loads. Media files are looked for, but not decoded."""

import hashlib
import sys
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from lightning.pytorch.utilities import rank_zero_only
from tqdm import tqdm

from omni.datamodules.layouts.base import Example, Layout, LeftOut, TableLayout
from omni.datamodules.layouts.doubts import doubt_about
from omni.datamodules.media.containers import MissingDecoder
from omni.datamodules.media.markers import without_markers
from omni.datamodules.media.sketches import sketch
from omni.datamodules.rewards.references import accepted_answers
from omni.modules.errors import OmniError

KEY_RANGE = 1 << 64
NO_KEY = KEY_RANGE - 1  # of a row that cannot be read. It lies above every share, so the row is never held out.


@dataclass
class Census:
    """What one pass over a data set has found."""

    keys: list[int] = field(default_factory=list)  # for each row, from `content_key`
    fingerprint: str = ""  # changes with any row, and with their order
    faults: dict[str, str] = field(default_factory=dict)  # why each bad row is bad, by its place
    doubts: list[tuple[str, str]] = field(default_factory=list)  # places of rows that look unintended, and why
    left_out: dict[int, str] = field(default_factory=dict)  # rows that the data set itself sets aside, and why
    with_media: Counter[str] = field(default_factory=Counter)  # how many rows have each kind
    several_answers: int = 0  # how many rows accept more than one


def take_census(name: str, layout: Layout, check: Callable[[Example], object] | None) -> Census:
    """`check` raises for a row that can be read, but cannot be trained on. Without it, only the keys are taken."""
    census = Census()
    content = hashlib.blake2b(digest_size=8)
    for row in _with_progress(range(len(layout)), f"Reading {name}"):
        key = NO_KEY
        try:
            example = layout.example(row)
            key = content_key(example)
            census.with_media.update({part.kind for part in example.media})
            if check is not None:
                content.update(repr((key, example.row)).encode(errors="replace"))
                census.several_answers += _accepts_several(example)
                if doubt := doubt_about(example):
                    census.doubts.append((layout.where(row), doubt))
                check(example)
        except MissingDecoder:
            raise
        except LeftOut as reason:
            census.left_out[row] = str(reason)
        except OmniError as error:
            census.faults[layout.where(row)] = str(error)
        census.keys.append(key)
    census.fingerprint = content.hexdigest()
    return census


def _accepts_several(example: Example) -> bool:
    """With choices, a list means all of them."""
    is_list = example.answer.startswith("[") and not (example.reference or example.row.get("options"))
    return is_list and len(accepted_answers(example.answer)) > 1


def _with_progress(rows: range, title: str) -> Iterable[int]:
    """A bar on the first rank, which appears only if the reading takes a while."""
    if getattr(rank_zero_only, "rank", 0):
        return rows
    pause = 0.2 if sys.stderr.isatty() else 30  # seconds between redraws: a log file keeps each
    return tqdm(rows, title, unit=" rows", leave=False, delay=max(pause, 3), mininterval=pause, maxinterval=30)


def content_key(example: Example) -> int:
    """A number that looks random, and is the same for rows that repeat a question and its media.

    Checkpoints store these, and they decide what is held out, so the recipe must never change. Answers, system turns,
    templates, case, spacing and the names of files make no difference.
    """
    text = "".join(without_markers(text) for role, text in example.turns if role != "system")
    squeezed = "".join(unicodedata.normalize("NFKC", text).casefold().split())
    pieces = [squeezed.encode(errors="replace"), *(part.fingerprint() for part in example.media)]
    return key_of(b"\0".join(pieces))


def key_of(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def files_fingerprint(layout: Layout) -> str:
    """For a data set that is too large to read at every start. A generated one has no files, and never changes."""
    files = layout.table.files if isinstance(layout, TableLayout) else []
    return hashlib.blake2b(b"".join(map(sketch, files)), digest_size=8).hexdigest()
