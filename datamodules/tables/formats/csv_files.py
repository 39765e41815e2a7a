"""CSV and TSV files to rows.

Which records count as rows is a stored format, since older runs know their held-out rows by position. So a record
that is plainly no row, such as a second header, keeps its place and gets a fault.
"""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from omni.datamodules.tables.doubts import spreadsheet_damage
from omni.datamodules.tables.formats.text_files import ParsedFile, read_text
from omni.datamodules.tables.progress import with_progress
from omni.datamodules.tables.values import Row, column_name
from omni.datamodules.tables.written import Written
from omni.modules.errors import OmniError, require

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 20
_MAX_HEADER_CHARACTERS = 1 << 16
_AROUND_NAMES = '\ufeff\xa0" '  # after a joined file's byte order mark, a quote is not read as one
_SECOND_HEADER = (
    "it is a second header, as in files that were joined. Remove it, and give all rows one order of columns."
)
_NUMBER = re.compile(r"(?!-0$)-?(0|[1-9]\d{0,17})(\.\d+)?([eE][-+]?\d{1,2})?", re.ASCII)
_QUOTING = 'Put quotes around a cell that holds a quote, and double the one inside, as in "5"" long".'


def read_csv(file: Path, expected: Collection[str]) -> ParsedFile:
    """`expected` are names that the columns may have. They tell the header from a title above it."""
    lines = io.StringIO(read_text(file), newline=None).readlines()
    skipped, delimiter = _find_header(lines[:_MAX_TITLE_LINES], expected)
    parsed = ParsedFile()
    header: _Header | None = None
    for first, last, cells in _records(file, lines, skipped, delimiter):
        if header is None:
            header = _Header(file, cells, expected)
            continue
        place = f"line {last}"
        if header.comes_again(cells):  # the rows below follow this one, whose order may differ
            parsed.faults[len(parsed.rows)] = _SECOND_HEADER
            parsed.add(place, header.row(cells))
            header = _Header(file, [header.spelling(cell) for cell in cells], expected)
            continue
        if len(cells) > len(header.names) and "".join(cells[len(header.names) :]).strip():
            raise OmniError(
                f"{file} {place} has {len(cells)} cells, but the header names {len(header.names)}. "
                "Put the column names on the first line, and quote cells that hold the separator.",
            )
        if first < last and _are_rows(lines[first - 1 : last], delimiter, len(cells)):
            fused = f"a quote on line {first} joins lines {first} to {last}, which look like rows, into one. {_QUOTING}"
            if delimiter == "\t":
                parsed.faults[len(parsed.rows)] = fused
            else:  # a text of several lines may have this many commas by chance
                parsed.doubts.append((place, fused))
        parsed.add(place, header.row(cells))
    _read_numbers(parsed, delimiter)
    return parsed


class _Header:
    """The names of a file's columns, in their order."""

    def __init__(self, file: Path, cells: Sequence[str], expected: Collection[str]) -> None:
        self.names = [cell.strip() for cell in cells]
        self._spellings = {column_name(name): name for name in self.names if name}
        require(len(self._spellings) == sum(map(bool, self.names)), f"{file} has the same column twice. Rename one.")
        self._known = self._spellings.keys() & set(expected)

    def row(self, cells: Sequence[str]) -> Row:
        row = dict(zip(self.names, cells, strict=False))
        row.pop("", None)
        return row

    def spelling(self, cell: str) -> str:
        """The name in a cell of a later header, as this one writes it."""
        name = cell.strip(_AROUND_NAMES)
        return self._spellings.get(column_name(name), name)

    def comes_again(self, cells: Sequence[str]) -> bool:
        """Whether the cells are these names again, in any order, perhaps with more or fewer beside them."""
        found = {cell.strip(_AROUND_NAMES).lower() for cell in cells if cell}
        if found.isdisjoint(self._spellings):
            return False
        names = self._spellings.keys()
        return found >= (self._known if len(self._known) > 1 else names) or (len(found) > 1 and found <= names)


def _records(file: Path, lines: list[str], skipped: int, delimiter: str) -> Iterator[tuple[int, int, list[str]]]:
    """The first line, the last line and the cells of each record that is not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), sum(map(len, lines))))
    shown = with_progress(lines[skipped:], f"Parsing {file.name}", "lines", of_a_file=True)
    reader = csv.reader(shown, delimiter=delimiter, strict=True)
    last = skipped
    try:
        for cells in reader:
            first = last + 1
            last = skipped + reader.line_num
            joined = "".join(cells)
            if ' "' in joined and any(map(_has_late_quote, cells)):
                yield first, last, _without_spaces(f"{file} line {first}", lines[first - 1 : last], cells, delimiter)
            elif joined.strip():
                yield first, last, cells
    except csv.Error as error:
        line = skipped + reader.line_num
        begun = f" in the row that begins on line {last + 1}" if last + 1 < line else ""
        raise OmniError(f"{file} line {line} is not valid CSV: {error}{begun}. {_QUOTING}") from error


def _has_late_quote(cell: str) -> bool:
    return cell.startswith(" ") and cell.lstrip(" ").startswith('"')


def _without_spaces(where: str, lines: list[str], cells: list[str], delimiter: str) -> list[str]:
    """Reads a record such as `1, "Red, or blue?"` again. By the standard, a quote after a space is ordinary text."""
    with suppress(csv.Error):
        return next(csv.reader(lines, delimiter=delimiter, strict=True, skipinitialspace=True))
    require(
        not any(_has_late_quote(cell) and cell.count('"') % 2 for cell in cells),
        f"{where} has a space before a quote, so its cells are unclear. Remove the spaces around the separators.",
    )
    return cells


def _are_rows(lines: Sequence[str], delimiter: str, width: int) -> bool:
    """Whether each of a record's lines is as wide as a whole row. In prose, a space follows a comma."""
    filled = [line for line in lines if line.strip()]
    is_prose = delimiter != "\t" and any(f"{delimiter} " in line for line in filled)
    return width > 1 and not is_prose and all(line.count(delimiter) == width - 1 for line in filled)


def _find_header(lines: Sequence[str], expected: Collection[str]) -> tuple[int, str]:
    """The number of lines above the header, and its delimiter.

    The header is the first line with two `expected` names, or else the first with one, or else the first of all.
    """
    delimiters = [max(_DELIMITERS, key=line.count) for line in lines]
    counts = []
    for line, delimiter in zip(lines, delimiters, strict=True):
        cells = next(csv.reader([line[:_MAX_HEADER_CHARACTERS]], delimiter=delimiter, skipinitialspace=True))
        names = {column_name(cell.strip(_AROUND_NAMES)) for cell in cells}
        counts.append(min(len(names.intersection(expected)), 2))
    if any(counts):
        number = counts.index(max(counts))
        return number, delimiters[number]
    return 0, max(_DELIMITERS, key=next((line for line in lines if line.strip()), "").count)


def _read_numbers(parsed: ParsedFile, delimiter: str) -> None:
    """A column holds numbers if every filled cell is plainly one, which "007" is not. Notes damaged ones on the way."""
    sound = [index for index in range(len(parsed.rows)) if index not in parsed.faults]
    for name in dict.fromkeys(name for row in parsed.rows for name in row):
        cells = {index: cell for index in sound if (cell := parsed.rows[index].get(name, "").strip())}
        parsed.doubts += [(parsed.places[index], text) for index, text in spreadsheet_damage(name, cells, delimiter)]
        if all(map(_NUMBER.fullmatch, cells.values())):
            for index, cell in cells.items():
                parsed.rows[index][name] = int(cell) if cell.lstrip("-").isdigit() else Written(cell)
