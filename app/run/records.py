"""Reading and writing the YAML and JSONL files that Omni stores. Nothing here imports torch."""

import json
import math
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml

from omni.app.run import formats
from omni.modules.common.files import append
from omni.modules.common.files import write_whole as write_whole  # programs import it from here
from omni.modules.errors import OmniError, require

Record = dict[str, Any]  # a JSON object or a YAML mapping
Key = tuple[str | int, ...]  # the way to a value in a record: names in mappings, and positions in lists
Settings = dict[str, Any]  # a configuration by dotted key, such as `model.rollout.group_size`


def append_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Add lines to a JSONL file. If its last line has no end, that line is not run together with the next."""
    last = b"\n"
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            last = file.read()
    append(path, (b"" if last == b"\n" else b"\n") + b"".join(line + b"\n" for line in lines))


def remove(path: Path) -> None:
    """Remove a file or a whole folder, if it is there."""
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def read_config(path: Path) -> Record:
    """Read a stored configuration or a recipe, and refuse one that a newer Omni wrote."""
    try:
        config = yaml.safe_load(_read(path)) or {}
    except (yaml.YAMLError, ValueError) as error:  # the latter for a date that is none
        raise OmniError(f"{path} is not valid YAML. Mend it:\n{error}") from error
    require(isinstance(config, dict), f"{path} is not a configuration. Write it as `key: value` lines.")
    check_version(config, formats.CONFIG, path)
    return config


def read_records(path: Path, kind: formats.Format, is_finished: bool = False) -> tuple[list[Record], int]:
    """Read the objects of a JSONL file, and count the lines that hold none.

    Unless the file `is_finished`, its last line may still be half written, and does not count as damaged.
    """
    # As bytes: a writer may stop inside a character, and text would also be split at a U+2028 in a response.
    content = _read(path) + (b"\n" if is_finished else b"")
    *lines, unfinished = content.split(b"\n")
    whole = [parse_record(line) for line in lines if line.strip()]
    records = [record for record in (*whole, parse_record(unfinished)) if record is not None]
    for record in records:
        check_version(record, kind, path)
    return records, whole.count(None)


def parse_record(line: bytes) -> Record | None:
    """The object on a line of JSONL, with None for each number that is not finite. None if the line holds no object."""
    try:
        record = json.loads(line, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) else None


def check_version(record: Record, kind: formats.Format, path: Path) -> None:
    """Refuse a record that this Omni cannot read. One that states no version, such as a recipe, has the first."""
    if fault := kind.fault(record.get("format_version", 1)):
        raise OmniError(f"{path} {fault}")


def leaves(
    value: Any, is_leaf: Callable[[Key, Any], bool] = lambda key, value: False, key: Key = ()
) -> Iterator[tuple[Key, Any]]:
    """Yield each value in a nested configuration with its key.

    It descends into mappings and into lists that hold a mapping, except into those of which `is_leaf` holds.
    """
    children: list[tuple[str | int, Any]] = []
    if isinstance(value, dict):
        children = [(str(name), child) for name, child in value.items()]
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        children = list(enumerate(value))
    if children and not is_leaf(key, value):
        for name, child in children:
            yield from leaves(child, is_leaf, (*key, name))
    elif key:
        yield key, value


def flatten(config: Record | str) -> Settings:
    """The value of each option in a configuration or its YAML. Default folders are named after it: keep its shape."""

    def is_option(key: Key, value: Any) -> bool:
        return isinstance(value, list) or len(key) == (2 if key[:1] == ("data",) else 3)

    tree = yaml.safe_load(config) if isinstance(config, str) else config
    return {".".join(map(str, key)): value for key, value in leaves(tree, is_option)}


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise OmniError(f"Cannot read {path} ({error.strerror}).") from error
