"""The text of a data file, and the form in which the readers of JSON and CSV give its rows.

Text files are not parsed by Arrow, whose type inference turns the answer "007" into 7 and refuses mixed columns.
"""

import gzip
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from omni.modules.errors import OmniError, require

MAX_UNPACKED_BYTES = 4 << 30
MAX_PACKING_RATIO = 500  # rows pack to a tenth or so, and a run of one character to a thousandth
RATIO_COUNTS_FROM_BYTES = 256 << 20


@dataclass
class ParsedFile:
    """What a text file holds. A place is the words that find a row in the file, such as "line 3"."""

    rows: list[Any] = field(default_factory=list)
    places: list[str] = field(default_factory=list)
    faults: dict[int, str] = field(default_factory=dict)  # by index: why a row cannot be what was meant
    doubts: list[tuple[str, str]] = field(default_factory=list)  # a place, and why it may not be what was meant
    texts: list[str] = field(default_factory=list)  # of those rows that stand in the file as JSON on their own

    def add(self, place: str, row: Any) -> None:
        self.places.append(place)
        self.rows.append(row)


def read_text(file: Path) -> str:
    try:
        data = _unpack(file) if file.suffix.lower() == ".gz" else file.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise OmniError(f"Cannot read {file} ({error}). Check the file, or fetch it again.") from error
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        raise _not_utf8(file, data.count(b"\n", 0, error.start) + 1) from error
    if "\0" in text[:8]:  # valid UTF-8, but no text
        raise _not_utf8(file, 1)
    return text


def _not_utf8(file: Path, line: int) -> OmniError:
    return OmniError(
        f"{file} line {line} is not UTF-8 text. Save the file as UTF-8. If it is compressed, unpack it, "
        "or for gzip end its name in .gz."
    )


def _unpack(file: Path) -> bytes:
    with file.open("rb") as packed, gzip.open(packed) as unpacked:
        size = 0
        while piece := unpacked.read(1 << 20):  # measures it without keeping anything
            size += len(piece)
            require(
                size <= MAX_UNPACKED_BYTES,
                f"{file} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB. Convert it to Parquet, which needs no memory.",
            )
            require(
                size <= max(RATIO_COUNTS_FROM_BYTES, MAX_PACKING_RATIO * packed.tell()),
                f"{file} unpacks to over {MAX_PACKING_RATIO} times its size. If that is right, unpack it yourself.",
            )
        unpacked.seek(0)
        return unpacked.read(size)
