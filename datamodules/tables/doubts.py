"""Signs that rows which parse are not what their author meant. They are only warned of, since they may be right."""

import pickle
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from omni.datamodules.tables.values import Row

SPLITS = ("train", "validation", "valid", "val", "dev", "test")

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_RETYPE = "Format the column as text in the spreadsheet, and enter the values again."
# The form of a whole cell, and what it may mean.
_DAMAGE = {
    r"-?\d(?:[.,]\d{1,5})?E\+[1-9]\d": f"a long number that a spreadsheet has rounded. {_RETYPE}",
    rf"\d\d?-{_MONTH}|{_MONTH}-\d\d": f"a fraction or a range that a spreadsheet has made a date. {_RETYPE}",
    r"-?(?:\d+|\d{1,3}(?:[. \xa0\u202f]\d{3})+),\d+": "a number with a decimal comma. If so, write a point.",
}
_DAMAGED = re.compile("|".join(f"({form})" for form in _DAMAGE), re.ASCII)
_THOUSANDS = re.compile(r"-?[1-9]\d{0,2},\d{3}")


def spreadsheet_damage(column: str, cells: Mapping[int, str], delimiter: str) -> Iterator[tuple[int, str]]:
    """For each kind of damage among a CSV column's cells: the index of the first such row, and what to say."""
    found: dict[int, list[int]] = {}
    for index, cell in cells.items():
        # Spreadsheets separate cells by semicolons where the comma is the decimal mark. Elsewhere 1,234 is whole.
        if (match := _DAMAGED.fullmatch(cell)) and (delimiter == ";" or not _THOUSANDS.fullmatch(cell)):
            found.setdefault(match.lastindex or 0, []).append(index)
    for kind, (first, *others) in found.items():
        more = f" (and {len(others):,} more like it)" if others else ""
        yield first, f"`{column}` has {cells[first][:40]}{more}, which looks like {list(_DAMAGE.values())[kind - 1]}"


def repeated_files(beginnings: Mapping[Path, Iterable[Row]]) -> Iterator[tuple[str, str]]:
    """The shards whose first rows are mostly those of an earlier one, as with two versions of one file."""
    seen: dict[int, Path] = {}
    for file, rows in beginnings.items():
        hashes = {hash(pickle.dumps(row)) for row in rows}
        earlier = [seen[key] for key in hashes if key in seen]
        if 2 * len(earlier) > len(hashes):
            yield str(file), f"it repeats rows of {earlier[0].name}, and both are read. If it is a copy, give one file."
        seen |= dict.fromkeys(hashes, file)


def mixed_splits(file: Path, rows: Iterable[Row]) -> Iterator[tuple[str, str]]:
    """A media folder's one metadata file may list the files of several splits, which are all read as one."""
    folders = {str(row.get("file_name")).lower().partition("/")[0] for row in rows}
    if len(splits := [split for split in SPLITS if split in folders]) > 1:
        yield (
            str(file),
            f"it lists files in the folders {' and '.join(splits)}, and all are read as one split. To keep them "
            "apart, replace it by a metadata file in each of those folders.",
        )
