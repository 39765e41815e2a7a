"""From data files to rows."""

import pickle
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate, chain
from pathlib import Path, PurePath

from omni.datamodules.tables.doubts import mixed_splits, repeated_files
from omni.datamodules.tables.formats.csv_files import read_csv
from omni.datamodules.tables.formats.json_files import read_json
from omni.datamodules.tables.formats.text_files import ParsedFile
from omni.datamodules.tables.formats.typed_files import TypedRows
from omni.datamodules.tables.values import Row, column_name
from omni.modules.errors import OmniError, require

ARROW = ".arrow"
SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv", ARROW)
HEADER_NAMES = ("question", "messages", "answer")
MAX_ROW_BYTES = 256 << 20  # room for a clip as a data: URL
MAX_DOUBTS = 20

_ROWS_COMPARED = 16  # at the beginning of each shard


class Table:
    """The rows of some data files by index, with column names in lower case. Media columns stay undecoded.

    Text files are held in memory. Parquet and Arrow files are mapped from the disk.
    """

    def __init__(self, files: Sequence[Path], header_names: Collection[str] = HEADER_NAMES) -> None:
        """`header_names` are columns that will be read. They tell a header from a title, and a row from a wrapper."""
        self.files = list(files)
        self.doubts: list[tuple[str, str]] = []  # the place of each row that parses but looks unintended, and why
        self._rows: TypedRows | list[Row] = []
        self._places: list[str] = []  # of text files' rows, within their file
        self._faults: dict[int, str] = {}
        self._lower: dict[str, str] = {}  # from each spelling of a column to its name
        is_typed = suffix(files[0]) in (".parquet", ARROW)
        counts = self._open_typed(header_names) if is_typed else self._read_texts(header_names)
        self._starts = [0, *accumulate(counts)]
        require(self._starts[-1], f"{files[0]} has no rows.")
        self.columns = list(dict.fromkeys(self._lower.values()))
        self.names = {name: spelling for spelling, name in reversed(self._lower.items())}  # as the file spells each
        self.doubts = [*self._doubts_about_files(), *self.doubts][:MAX_DOUBTS]

    def __len__(self) -> int:
        return self._starts[-1]

    def row(self, index: int) -> Row:
        self.check(index)
        lower = self._lower
        return {lower[spelling]: value for spelling, value in self.stored(index).items()}

    def check(self, index: int) -> None:
        """Raises if what stands at this place among the stored rows is plainly not meant as a row."""
        if index in self._faults:
            raise OmniError(self._faults[index])

    def stored(self, index: int) -> Row:
        """The row with the names that its file has. It is the table's own, so copy it before changing it."""
        return self._rows[index]

    def where(self, index: int) -> str:
        """How a user finds the row."""
        if self._places:
            return f"{self.files[bisect_right(self._starts, index) - 1]} {self._places[index]}"
        return f"{self.files[0] if len(self.files) == 1 else self.files[0].parent} row {index + 1}"

    def _open_typed(self, header_names: Collection[str]) -> list[int]:
        """Returns the number of rows in each file."""
        self._rows = TypedRows(self.files, {*HEADER_NAMES, *header_names})
        for file, header in zip(self.files, self._rows.headers, strict=True):
            for name in _repeated(header):
                twice = f"has the same column twice (`{name}`)"
                require(name not in header_names, f"{file} {twice}. Rename one.")
                self.doubts.append((str(file), f"it {twice}, and the second hides the first. Rename one."))
            self._lower |= {spelling: column_name(spelling) for spelling in header}
        return self._rows.counts

    def _read_texts(self, header_names: Collection[str]) -> list[int]:
        """Returns the number of rows in each file."""
        rows: list[Row] = []
        counts = []
        for file in self.files:
            parsed = (read_csv if suffix(file) in (".csv", ".tsv") else read_json)(file, header_names)
            self._lower |= {spelling: column_name(spelling) for spelling in _checked_columns(file, parsed)}
            self._faults |= {len(rows) + index: fault for index, fault in parsed.faults.items()}
            self.doubts += [(f"{file} {place}", doubt) for place, doubt in parsed.doubts[:MAX_DOUBTS]]
            self._places += parsed.places
            rows += parsed.rows
            counts.append(len(parsed.rows))
        self._rows = rows
        return counts

    def _doubts_about_files(self) -> Iterator[tuple[str, str]]:
        if len(self.files) > 1:
            spans = zip(self.files, self._starts, self._starts[1:], strict=False)
            yield from repeated_files(
                {file: self._readable(range(start, end)[:_ROWS_COMPARED]) for file, start, end in spans}
            )
        elif "file_name" in self.columns:
            yield from mixed_splits(self.files[0], self._readable(range(self._starts[-1])))

    def _readable(self, indices: range) -> Iterator[Row]:
        for index in indices:
            with suppress(OmniError):  # it is named when it is read as a prompt
                yield self._rows[index]


def suffix(file: PurePath) -> str:
    """The file's suffix in lower case. For a gzipped text file, it is the one before `.gz`."""
    return PurePath(re.sub(r"(?<!\.parquet)(?<!\.arrow)\.gz$", "", file.name.lower())).suffix


def _repeated(header: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(map(column_name, header)).items() if count > 1]


def _checked_columns(file: Path, parsed: ParsedFile) -> Iterable[str]:
    """The columns of a text file's rows, as it spells them. Refuses the file if a row is malformed or too large."""
    headers: dict[tuple[str, ...], None] = {}
    for place, row in zip(parsed.places, parsed.rows, strict=True):
        if not isinstance(row, dict):
            raise OmniError(f'{file} {place} is not an object. Write each row as {{"question": ...}}.')
        if (header := tuple(row)) not in headers:
            require(not _repeated(header), f"{file} {place} has the same column twice. Rename one.")
            headers[header] = None
        try:
            size = len(pickle.dumps(row))  # as it would travel to a grading worker
        except RecursionError as error:
            raise OmniError(f"{file} {place} nests too deeply. Flatten it.") from error
        if size > MAX_ROW_BYTES:
            raise OmniError(f"{file} {place} is over {MAX_ROW_BYTES >> 20} MiB. Keep its media in files.")
    return chain.from_iterable(headers)
