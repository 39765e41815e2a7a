"""From data files, or a Python object, to rows."""

import gc
import pickle
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate, chain, starmap
from pathlib import Path, PurePath

import pyarrow

from omni.datamodules.tables.cache import Entry, Facts, FileIdentity, cached, file_identity, remembered
from omni.datamodules.tables.doubts import mixed_splits, repeated_files
from omni.datamodules.tables.formats.csv_files import read_csv
from omni.datamodules.tables.formats.json_files import read_json
from omni.datamodules.tables.formats.packed_rows import PackedRows, from_json, packed, to_json
from omni.datamodules.tables.formats.text_files import ParsedFile
from omni.datamodules.tables.formats.typed_files import TypedRows
from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.progress import with_progress
from omni.datamodules.tables.values import Row, column_name
from omni.modules.errors import OmniError, require

ARROW = ".arrow"
SUFFIXES = (".parquet", ".jsonl", ".json", ".csv", ".tsv", ARROW)
HEADER_NAMES = ("question", "messages", "answer")
MAX_ROW_BYTES = 256 << 20  # room for a clip as a data: URL
MAX_DOUBTS = 20
# A smaller table is read in a moment, so it stays out of the cache.
CACHED_FROM_BYTES = 1 << 20
CACHED_FROM_ROWS = 5000

_ROWS_COMPARED = 16  # at the beginning of each shard
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+>")


class Table:
    """The rows of a data set by index, with column names in lower case. Media columns stay undecoded.

    Small text files are held in memory. All others are mapped from the disk. An object's rows never use the cache,
    since nothing short of reading them tells whether they have changed.
    """

    def __init__(self, source: Sequence[Path] | ObjectRows, header_names: Collection[str] = HEADER_NAMES) -> None:
        """`header_names` are columns that will be read. They tell a header from a title, and a row from a wrapper."""
        files = [] if isinstance(source, ObjectRows) else list(source)
        self.files = files
        self.origin = source.place if isinstance(source, ObjectRows) else str(files[0])  # names it in messages
        self.doubts: list[tuple[str, str]] = []  # the place of each row that parses but looks unintended, and why
        self._rows: TypedRows | PackedRows | ObjectRows | list[Row] = []
        self._places: list[str] = []  # of small text files' rows, within their file
        self._faults: dict[int, str] = {}
        self._lower: dict[str, str] = {}  # from each spelling of a column to its name
        versions = _versions(files)
        self.identity = repr((self.files, versions, sorted(header_names)))  # changes whenever a row may have
        is_large = bool(versions) and sum(version.size for version in versions) >= CACHED_FROM_BYTES
        if isinstance(source, ObjectRows):
            counts = self._open_object(source, header_names)
        elif suffix(files[0]) in (".parquet", ARROW):
            counts = self._open_typed(header_names)
        else:
            counts = self._map_texts(header_names) if is_large else self._read_texts(header_names)
        self._starts = [0, *accumulate(counts)]
        self.is_cached = is_large or (bool(versions) and self._starts[-1] >= CACHED_FROM_ROWS)
        require(self._starts[-1], f"{self.origin} has no rows.")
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
        if isinstance(self._rows, ObjectRows):
            return f"{self.origin} row {index + 1}"
        if isinstance(self._rows, TypedRows):
            return f"{self.files[0] if len(self.files) == 1 else self.files[0].parent} row {index + 1}"
        place = self._rows.place(index) if isinstance(self._rows, PackedRows) else self._places[index]
        return f"{self.files[bisect_right(self._starts, index) - 1]} {place}"

    def as_text(self, value: object) -> str:
        """A text to hash for some of a row's values. It is the same in every process, whatever objects they hold."""
        return repr(value) if self.files else _ADDRESS.sub(">", repr(value))

    def remembered(self, question: object, compute: Callable[[], Facts]) -> Facts:
        """The result of a pass over the rows, which the cache keeps for a large table. JSON must be able to hold it.

        `question` names the pass, with all that it depends on besides the rows.
        """
        return remembered((question, self.identity), compute) if self.is_cached else compute()

    def _open_typed(self, header_names: Collection[str]) -> list[int]:
        """Returns the number of rows in each file."""
        self._rows = TypedRows(self.files, {*HEADER_NAMES, *header_names})
        for file, header in zip(self.files, self._rows.headers, strict=True):
            self._add_header(str(file), header, header_names)
        return self._rows.counts

    def _open_object(self, rows: ObjectRows, header_names: Collection[str]) -> list[int]:
        self._rows = rows
        self._faults = dict(rows.faults)
        for header in rows.headers:
            self._add_header(rows.place, header, header_names)
        return [len(rows)]

    def _add_header(self, where: str, header: Sequence[str], header_names: Collection[str]) -> None:
        for name in _repeated(header):
            twice = f"has the same column twice (`{name}`)"
            require(name not in header_names, f"{where} {twice}. Rename one.")
            self.doubts.append((where, f"it {twice}, and the second hides the first. Rename one."))
        self._lower |= {spelling: column_name(spelling) for spelling in header}

    def _read_texts(self, header_names: Collection[str]) -> list[int]:
        """Returns the number of rows in each file."""
        rows: list[Row] = []
        counts = []
        for parsed, _ in self._parsed(header_names):
            self._places += parsed.places
            rows += parsed.rows
            counts.append(len(parsed.rows))
        self._rows = rows
        return counts

    def _map_texts(self, header_names: Collection[str]) -> list[int]:
        """Like `_read_texts`, but through the cache."""
        entry = cached(("rows", self.identity), lambda: self._pack_texts(header_names))
        self._rows = PackedRows(entry.columns)
        self._lower = {spelling: column_name(spelling) for spelling in from_json(entry.facts["spellings"])}
        self._faults = dict(entry.facts["faults"])
        self.doubts = [(where, doubt) for where, doubt in entry.facts["doubts"]]
        return entry.facts["counts"]

    def _pack_texts(self, header_names: Collection[str]) -> Entry:
        with _without_collections():
            tables = list(starmap(packed, self._parsed(header_names)))
        facts = {
            "counts": list(map(len, tables)),
            "spellings": to_json(list(self._lower)),
            "faults": list(self._faults.items()),
            "doubts": self.doubts,
        }
        return Entry(facts, pyarrow.concat_tables(tables))

    def _parsed(self, header_names: Collection[str]) -> Iterator[tuple[ParsedFile, list[str]]]:
        """Each text file with its columns. Those, and its faults and doubts, are noted on the way."""
        start = 0
        for file in self.files:
            parsed = (read_csv if suffix(file) in (".csv", ".tsv") else read_json)(file, header_names)
            columns = list(_checked_columns(file, parsed))
            self._lower |= {spelling: column_name(spelling) for spelling in columns}
            self._faults |= {start + index: fault for index, fault in parsed.faults.items()}
            self.doubts += [(f"{file} {place}", doubt) for place, doubt in parsed.doubts[:MAX_DOUBTS]]
            start += len(parsed.rows)
            yield parsed, columns

    def _doubts_about_files(self) -> Iterator[tuple[str, str]]:
        if len(self.files) > 1:
            spans = zip(self.files, self._starts, self._starts[1:], strict=False)
            yield from repeated_files(
                {file: self._readable(range(start, end)[:_ROWS_COMPARED]) for file, start, end in spans}
            )
        elif self.files and "file_name" in self.columns:
            rows = self._readable(range(self._starts[-1]))
            yield from map(tuple, self.remembered("splits", lambda: list(mixed_splits(self.files[0], rows))))

    def _readable(self, indices: range) -> Iterator[Row]:
        for index in indices:
            with suppress(OmniError):  # it is named when it is read as a prompt
                yield self._rows[index]


def suffix(file: PurePath) -> str:
    """The file's suffix in lower case. For a gzipped text file, it is the one before `.gz`."""
    return PurePath(re.sub(r"(?<!\.parquet)(?<!\.arrow)\.gz$", "", file.name.lower())).suffix


def _versions(files: Sequence[Path]) -> list[FileIdentity]:
    """Empty if a file cannot be found. Its reader then says so."""
    try:
        return list(map(file_identity, files))
    except OSError:
        return []


@contextmanager
def _without_collections() -> Iterator[None]:
    """Parsing makes millions of objects and no garbage, so the collector would only walk through them many times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _repeated(header: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(map(column_name, header)).items() if count > 1]


def _checked_columns(file: Path, parsed: ParsedFile) -> Iterable[str]:
    """The columns of a text file's rows, as it spells them. Refuses the file if a row is malformed or too large."""
    headers: dict[tuple[str, ...], None] = {}
    rows = with_progress(parsed.rows, f"Checking {file.name}", of_a_file=True)
    for place, row in zip(parsed.places, rows, strict=True):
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
