"""What a table needs of rows that are a Python object."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence

from omni.datamodules.tables.objects.python_values import as_given, as_stored
from omni.datamodules.tables.values import Row
from omni.datamodules.tables.written import Label

Processor = Callable[[Row], Row | None]


class ObjectRows(ABC):
    """Gives the rows by index, with the values that a data file would have. It never changes the user's object."""

    title: str  # what kind of object it is
    place: str  # stands for a file's name in messages and prompt ids, as in `data.train row 3`
    headers: Sequence[Sequence[str]]  # the columns as they are spelt: of all rows, or of each that has others
    faults: Mapping[int, str] = {}  # why a row cannot be used, by its index
    transform: Processor | None = None  # which the object itself applies to a row before it gives it out

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: int) -> Row: ...

    def processor(self, own: Processor | None) -> Processor | None:
        """What the table is to apply to each row: the transform, and then the user's processor."""
        steps = [step for step in (self.transform, own) if step is not None]
        return _InPython(steps) if steps else None


class _InPython:
    """Calls the user's functions with the values that their program knows, such as PIL images."""

    def __init__(self, steps: list[Processor]) -> None:
        self._steps = steps

    def __call__(self, stored: Row) -> Row | None:
        row = as_given(stored)
        for step in self._steps:
            row = step(row)
        if not isinstance(row, Mapping):  # for the table to judge
            return row
        labels = {name: cell for name, cell in stored.items() if isinstance(cell, Label)}
        kept = {name: label for name, label in labels.items() if type(row.get(name)) is int and row[name] == label}
        return as_stored(row, encodes=False) | kept  # a class that comes back as it went keeps its name
