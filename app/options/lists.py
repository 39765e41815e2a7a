"""Makes a later list of rewards or thresholds replace an earlier one.

The parser would merge them item by item, so that a reward inherits the weight and the options of another.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from omni.app.run.records import flatten

_EMPTY = {"data.rewards": "null", "acceptance": "[]"}


def replacing_lists(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with a flag that empties a list before each that sets it. `--data.rewards NAME` becomes a list."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        is_recipe = flag in ("--config", "-c")
        if not (is_recipe or flag[2:] in _EMPTY) or not (value := value if has_value else next(remaining, "")):
            yield argument
            continue
        keys = _keys_of_recipe(Path(value)) if is_recipe else [flag[2:]]
        yield from (f"--{key}={_EMPTY[key]}" for key in keys if key in _EMPTY)
        yield from (flag, _as_reward_list(value) if flag == "--data.rewards" else value)


def _keys_of_recipe(path: Path) -> list[str]:
    """None for a pipe, which can be read only once, or for a faulty file, which the parser will explain."""
    with suppress(yaml.YAMLError, ValueError, OSError):
        return list(flatten(path.read_text(encoding="utf-8"))) if path.is_file() else []
    return []


def _as_reward_list(value: str) -> str:
    is_name = value != "null" and not value.lstrip().startswith(("[", "{", "-")) and not value.endswith(".yaml")
    return json.dumps([{"name": value}]) if is_name else value
