"""Makes the values of typed columns print as they were meant: 0.1, not 0.10000000149011612, and `cat`, not 0."""

import json
import math
from collections.abc import Callable, Collection
from datetime import datetime, time
from functools import partial
from typing import Any

import datasets
import numpy
import pyarrow
from pyarrow import types

from omni.datamodules.tables.values import column_name
from omni.datamodules.tables.written import Day, Fixed, Label, Real, Written

Conversion = Callable[[Any], Any]  # never given None

MAX_LIST_ITEMS = 256  # a longer list is an embedding or a waveform, which nobody reads as text

_LISTS = (pyarrow.ListType, pyarrow.LargeListType, pyarrow.FixedSizeListType)


def row_conversion(schema: pyarrow.Schema, decoded: Collection[str]) -> Conversion | None:
    """What to apply to each row with this schema, or None if its values are right as Arrow gives them.

    `datasets` stores values of mixed types as JSON. They are decoded in the columns `decoded`. Elsewhere they stay
    texts, which users' rewards and processors parse themselves.
    """
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = datasets.Features.from_dict(metadata.get("info", {}).get("features") or {})
    return _for_fields(
        {
            field.name: _conversion(field.type, features.get(field.name), column_name(field.name) in decoded)
            for field in schema
        }
    )


def _conversion(kind: pyarrow.DataType, feature: Any, decodes: bool) -> Conversion | None:
    """`feature` is what `datasets` has noted about the values, if anything. Only it knows the names of classes."""
    if types.is_dictionary(kind):
        return _conversion(kind.value_type, feature, decodes)
    if types.is_struct(kind):
        features = feature if isinstance(feature, dict) else {}
        return _for_fields({field.name: _conversion(field.type, features.get(field.name), decodes) for field in kind})
    if isinstance(kind, _LISTS):
        convert = _conversion(kind.value_type, getattr(feature, "feature", None), decodes)
        return partial(_items, convert) if convert else None
    if isinstance(kind, pyarrow.JsonType) and decodes:
        return json.JSONDecoder(parse_float=Written).decode
    if types.is_integer(kind) and isinstance(feature, datasets.ClassLabel):
        return partial(_label, {-1: ""} | dict(enumerate(feature.names)))
    if types.is_floating(kind):
        return partial(as_real, numpy.dtype(f"float{kind.bit_width}").type)
    if types.is_decimal(kind):
        return Fixed
    return as_day if types.is_timestamp(kind) and kind.tz is None else None


def _for_fields(conversions: dict[str, Conversion | None]) -> Conversion | None:
    needed = {name: convert for name, convert in conversions.items() if convert}
    return partial(_fields, needed) if needed else None


def _fields(conversions: dict[str, Conversion], value: dict[str, Any]) -> dict[str, Any]:
    for name, convert in conversions.items():
        if value[name] is not None:
            value[name] = convert(value[name])
    return value


def _items(convert: Conversion, items: list[Any]) -> list[Any]:
    return items if len(items) > MAX_LIST_ITEMS else [None if item is None else convert(item) for item in items]


def _label(names: dict[int, str], number: int) -> int:
    return Label(number, names[number]) if number in names else number


def as_real(width: Callable[[Any], object], number: Any) -> float:
    """numpy prints the fewest digits that give the same number again at the column's own width."""
    return Real(str(width(number))) if math.isfinite(number) else float(number)


def as_day(moment: datetime) -> datetime:
    return Day(moment.year, moment.month, moment.day) if moment.time() == time() else moment
