"""Reads what a run has stored, also while it is being written. Nothing here imports torch."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from omni.app.run import formats

Record = dict[str, Any]
Series = dict[int, float | None]  # by step, ascending; None where the value was not finite


class InputError(Exception):
    """Printed like an `OmniError`, whose package cannot be imported without torch."""


@dataclass(frozen=True)
class Run:
    folder: Path
    config: Record
    metrics: dict[str, Series]
    damaged_lines: int = 0

    @property
    def step(self) -> int:
        """How many are finished."""
        return max(self.metrics.get("train/loss", {}), default=0)

    @property
    def planned_steps(self) -> int | None:
        steps = self.setting("trainer.max_steps")
        return steps if isinstance(steps, int) and steps > 0 else None

    def setting(self, key: str) -> Any:
        value: Any = self.config
        for name in key.split("."):
            value = value.get(name) if isinstance(value, dict) else None
        return value

    def values(self, metric: str) -> list[float]:
        return [value for value in self.metrics.get(metric, {}).values() if value is not None]


def read_run(folder: Path) -> Run:
    if not (folder / "config.yaml").is_file():
        inside = sorted(str(path.parent) for path in folder.glob("*/config.yaml"))
        hint = f" Name one inside it, such as {inside[0]}." if inside else ""
        raise InputError(f"{folder} is not a run folder: it has no config.yaml.{hint}")
    path = folder / "metrics.jsonl"
    records, damaged = read_records(path, formats.METRICS) if path.exists() else ([], 0)
    steps = [record for record in records if isinstance(record.get("step"), int)]
    metrics: dict[str, Series] = {}
    for record in sorted(steps, key=lambda record: record["step"]):
        for name, value in record.items():
            if name not in ("format_version", "step") and isinstance(value, int | float | None):
                metrics.setdefault(name, {})[record["step"]] = value
    return Run(folder, read_config(folder / "config.yaml"), metrics, damaged)


def read_config(path: Path) -> Record:
    try:
        config = yaml.safe_load(_read(path)) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML. Mend it:\n{error}") from error
    if not isinstance(config, dict):
        raise InputError(f"{path} is not a configuration. Write it as `key: value` lines.")
    check_version(config, formats.CONFIG, path)
    return config


def read_records(path: Path, kind: formats.Format, is_finished: bool = False) -> tuple[list[Record], int]:
    """The objects of a JSONL file, and how many lines hold none. Until it is finished, the last may be torn."""
    # As bytes: a writer may stop inside a character, and text would also be split at a U+2028 in a response.
    *lines, unfinished = (_read(path) + b"\n" * is_finished).split(b"\n")
    whole = [_parse(line) for line in lines if line.strip()]
    records = [record for record in (*whole, _parse(unfinished)) if record is not None]
    for record in records:
        check_version(record, kind, path)
    return records, whole.count(None)


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line, parse_float=_finite, parse_constant=_finite)
    except ValueError:
        return None
    return record if isinstance(record, dict) else None


def _finite(text: str) -> float | None:
    return value if math.isfinite(value := float(text)) else None


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path} ({error.strerror}).") from error


def check_version(record: Record, kind: formats.Format, path: Path) -> None:
    """A record that states no version, as a recipe does not, has the first."""
    if fault := kind.fault(record.get("format_version", 1)):
        raise InputError(f"{path} {fault}")
