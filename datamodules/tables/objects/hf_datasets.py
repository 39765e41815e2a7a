"""A `datasets.Dataset` to rows, read where they lie."""

import copy
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import datasets
import pyarrow

from omni.datamodules.tables.formats.typed_files import ArrowRows
from omni.datamodules.tables.formats.typed_values import Conversion, row_conversion
from omni.datamodules.tables.objects.base import ObjectRows
from omni.datamodules.tables.objects.python_values import MEDIA_KEYS, StoredImage, with_own_path
from omni.datamodules.tables.values import Row, column_name


class DatasetRows(ArrowRows, ObjectRows):
    """Takes the rows from the data set's Arrow table, so nothing is copied and no media are decoded.

    Of a format, the choice of columns and a transform count. Whether it gives tensors or lists makes no difference.
    """

    title = "a Dataset"

    def __init__(self, dataset: datasets.Dataset, place: str) -> None:
        super().__init__()
        self.place = place
        self._given = copy.copy(dataset)  # which shares the table, and keeps today's format
        chosen = dataset.format
        columns = list(dataset.column_names if chosen["output_all_columns"] else chosen["columns"])
        self.headers = [columns]
        if chosen["type"] == "custom":
            self.transform = partial(_transformed, chosen["format_kwargs"]["transform"], chosen["columns"])
        self._arrow = copy.copy(dataset)
        self._arrow.set_format("arrow", columns)
        features = datasets.Features({name: dataset.features[name] for name in columns})
        schema = features.arrow_schema
        self._convert_values = row_conversion(schema, set(map(column_name, columns)))
        self._media = {field.name: features[field.name] for field in schema if "bytes: " in str(field.type)}

    def __reduce__(self) -> tuple[Any, ...]:
        return DatasetRows, (self._given, self.place)

    def __len__(self) -> int:
        return len(self._arrow)

    def _slice(self, index: int, count: int) -> tuple[pyarrow.Table, Conversion]:
        return self._arrow[index : index + count], self._convert

    def _convert(self, row: Row) -> Row:
        row = self._convert_values(row) if self._convert_values else row
        return row | {name: _with_media(row[name], feature) for name, feature in self._media.items()}


def _with_media(value: Any, feature: Any) -> Any:
    """Marks the media in a value, and among them the images that the data set would give out as PIL images."""
    if isinstance(value, list):
        return [_with_media(item, getattr(feature, "feature", None)) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() != MEDIA_KEYS:
        features = feature if isinstance(feature, dict) else {}
        return {key: _with_media(item, features.get(key)) for key, item in value.items()}
    if not (isinstance(feature, datasets.Image) and feature.decode):
        return with_own_path(value)
    image = StoredImage(with_own_path(value))
    image.mode = feature.mode
    return image


def _transformed(transform: Callable[[Row], Mapping[str, Any]], columns: Collection[str], row: Row) -> Row:
    """A transform takes and gives a batch. The columns that it is not meant for pass it by."""
    batch = transform({name: [row[name]] for name in columns})
    if not isinstance(batch, Mapping) or any(isinstance(cells, str) or len(cells) != 1 for cells in batch.values()):
        raise TypeError("it must return a dict with a list for each column, as long as the lists that it was given")
    others = {name: cell for name, cell in row.items() if name not in columns}
    return {name: cells[0] for name, cells in batch.items()} | others
