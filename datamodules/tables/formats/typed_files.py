"""Parquet and Arrow files to rows, mapped from the disk.

`datasets.Dataset.from_parquet` is not used. It casts every shard to the types of the first, which turns the answer
"007" into 7, and it takes a replaced file for the one in its cache.
"""

import hashlib
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Collection, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import Any

import filelock
import pyarrow
import pyarrow.parquet

from omni.datamodules.tables.cache import cache_folder
from omni.datamodules.tables.formats.typed_values import Conversion, row_conversion
from omni.datamodules.tables.progress import progress
from omni.datamodules.tables.values import Row
from omni.modules.common.files import remove_unfinished, writing
from omni.modules.errors import OmniError, first_line

MAX_BLOCK_BYTES = 4 << 20

_BATCH_ROWS = 1024
_BATCH_BYTES = 64 << 20
_FEATHER = b"ARROW1"  # begins Arrow's file format; `datasets` writes its stream format


class ArrowRows(ABC):
    """Rows that Arrow holds, by index.

    Arrow makes Python values much faster for many rows than for one. So while rows are asked for in order, they are
    made in ever larger blocks. A jump makes a single row.
    """

    def __init__(self) -> None:
        self._block: tuple[int, list[Row]] = (0, [])  # the index of its first row, and its rows

    def __getitem__(self, index: int) -> Row:
        start, rows = self._block
        if not start <= index < start + len(rows):
            goes_on = start <= index <= start + 2 * len(rows)
            rows = self._read(index, min(2 * len(rows) + 1, _BATCH_ROWS) if goes_on else 1)
            start = index
            self._block = (start, rows)
        return rows[index - start]

    @abstractmethod
    def _slice(self, index: int, count: int) -> tuple[pyarrow.RecordBatch | pyarrow.Table, Conversion | None]:
        """At least one row, and up to `count`, from `index` on; and what to apply to each."""

    def _read(self, index: int, count: int) -> list[Row]:
        block, convert = self._slice(index, count)
        while len(block) > 1 and block.nbytes > MAX_BLOCK_BYTES:
            block = block.slice(0, len(block) // 2)
        try:
            rows = block.to_pylist()
            return list(map(convert, rows)) if convert else rows
        except (ValueError, OverflowError, RecursionError) as error:  # not UTF-8, or past the year 9999
            if len(block) > 1:
                return self._read(index, 1)
            raise OmniError(f"one of its values is damaged ({first_line(error)}). Remove the row.") from error


class TypedRows(ArrowRows):
    """The rows of some Parquet or Arrow files. Each file keeps its own types."""

    def __init__(self, files: Sequence[Path], decoded: Collection[str]) -> None:
        """`decoded` are the columns in which values that are stored as JSON are parsed."""
        super().__init__()
        self._files = files
        self._decoded = decoded
        self.headers: list[list[str]] = []  # each file's columns
        self.counts: list[int] = []  # each file's rows
        self._batches: list[tuple[pyarrow.RecordBatch, Conversion | None]] = []
        for file in files:
            self._add(file)
        self._starts = [0, *accumulate(len(batch) for batch, _ in self._batches)]

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process maps the files itself, and is not sent their content."""
        return TypedRows, (self._files, self._decoded)

    def _add(self, file: Path) -> None:
        is_parquet = file.suffix.lower() == ".parquet"
        try:
            table = _mapped_copy(file) if is_parquet else _mapped(file)
            convert = row_conversion(table.schema, self._decoded)
        except (pyarrow.ArrowException, OSError, ValueError, TypeError) as error:
            raise OmniError(
                f"Cannot read {file} as {'Parquet' if is_parquet else 'Arrow'} ({first_line(error)}). "
                "Check the file, or fetch it again."
            ) from error
        self.headers.append(table.column_names)
        self.counts.append(len(table))
        self._batches += [(batch, convert) for batch in table.to_batches(_BATCH_ROWS)]

    def _slice(self, index: int, count: int) -> tuple[pyarrow.RecordBatch, Conversion | None]:
        which = bisect_right(self._starts, index) - 1
        batch, convert = self._batches[which]
        return batch.slice(index - self._starts[which], count), convert


def _mapped(file: Path) -> pyarrow.Table:
    source = pyarrow.memory_map(str(file))
    is_feather = source.read(len(_FEATHER)) == _FEATHER
    source.seek(0)
    table = (pyarrow.ipc.open_file if is_feather else pyarrow.ipc.open_stream)(source).read_all()
    table.validate()  # the sizes alone, which costs nothing
    return table


def _mapped_copy(file: Path) -> pyarrow.Table:
    """A Parquet file's rows. A copy in the cache that is cut short or cannot be mapped is made again."""
    copy = _as_arrow(file)
    with suppress(pyarrow.ArrowException, OSError), file.open("rb") as opened:
        if len(table := _mapped(copy)) == pyarrow.parquet.read_metadata(opened).num_rows:
            return table
    with suppress(OSError):
        copy.unlink()
    return _mapped(_as_arrow(file))


def _as_arrow(file: Path) -> Path:
    """An unpacked copy of a Parquet file, in the cache of `datasets`. The first process to need it writes it."""
    status = file.stat()
    # `cp -p` and `rsync` keep a file's time of modification, but no program can keep its time of change.
    identity = repr((file.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    cache = cache_folder()
    copy = cache / f"{hashlib.blake2b(identity.encode(), digest_size=16).hexdigest()}.arrow"
    if copy.exists():
        return copy
    with file.open("rb") as opened:
        parquet = pyarrow.parquet.ParquetFile(opened, buffer_size=1 << 20, pre_buffer=False)
        try:
            cache.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(copy.with_suffix(".lock")):
                if not copy.exists():
                    _unpack(parquet, copy, file.name)
        except OSError as error:
            if error.errno is None:  # Arrow's word for damaged content
                raise OSError(error.strerror or error) from error
            raise OmniError(
                f"Cannot unpack {file} into {cache} ({error.strerror}). Make room there, or set HF_DATASETS_CACHE."
            ) from error
    return copy


def _unpack(parquet: pyarrow.parquet.ParquetFile, copy: Path, name: str) -> None:
    remove_unfinished(copy)
    with (
        writing(copy) as unfinished,
        unfinished.open("wb") as sink,
        pyarrow.ipc.new_stream(sink, parquet.schema_arrow) as writer,
        progress(f"Unpacking {name}", parquet.metadata.num_rows, on_any_rank=True, of_a_file=True) as advance,
    ):
        for number in range(parquet.num_row_groups):
            group = parquet.metadata.row_group(number)
            fitting = _BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1)
            for batch in parquet.iter_batches(min(fitting + 1, _BATCH_ROWS), [number], use_threads=False):
                writer.write_batch(batch)
                advance(len(batch))
