"""Makes a later list of rewards, tools or thresholds replace an earlier one, and so a later environment.

The parser would merge them item by item, so that a reward inherits the weight and the options of another.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import yaml

from omni.app.run.records import Settings, flatten

_TOOLS = "data.tools"
_ENVIRONMENT = "data.environment"
_EMPTY = {"data.rewards": "null", _TOOLS: "null", _ENVIRONMENT: "null", "acceptance": "[]"}


def replacing_lists(arguments: Sequence[str]) -> Iterator[str]:
    """The arguments, with a flag that empties a list before each that sets it. A bare name gets its long form."""
    remaining = iter(arguments)
    for argument in remaining:
        flag, has_value, value = argument.partition("=")
        is_recipe = flag in ("--config", "-c")
        if not (is_recipe or flag[2:] in _EMPTY):
            yield argument
        elif not (value := value if has_value else next(remaining, "")):
            yield f"{flag}=null" if flag[2:] in (_TOOLS, _ENVIRONMENT) else argument
        elif is_recipe:
            settings = _settings_of_recipe(Path(value))
            yield from (f"--{key}={_EMPTY[key]}" for key in _EMPTY if _is_replaced(key, settings))
            yield from (flag, value)
            names = {key: name for key in (_TOOLS, _ENVIRONMENT) if isinstance(name := settings.get(key), str) and name}
            yield from (f"--{key}={_long_form(key, name)}" for key, name in names.items())
        else:
            yield from (f"{flag}={_EMPTY[flag[2:]]}", flag, _long_form(flag[2:], value))


def _settings_of_recipe(path: Path) -> Settings:
    """None for a pipe, which can be read only once, or for a faulty file, which the parser will explain."""
    with suppress(yaml.YAMLError, ValueError, OSError):
        return flatten(path.read_text(encoding="utf-8")) if path.is_file() else {}
    return {}


def _is_replaced(key: str, settings: Settings) -> bool:
    """An environment without a `name` only changes the options of the earlier one."""
    return key in settings and not (isinstance(settings[key], dict) and "name" not in settings[key])


def _long_form(key: str, value: str) -> str:
    """In this form, a later flag can add a tool, or set an option."""
    if key == _TOOLS and value.lstrip().startswith("{"):
        return f"[{value}]"
    if value == "null" or value.lstrip().startswith(("[", "{", "-")) or value.endswith(".yaml"):
        return value
    forms = {"data.rewards": [{"name": value}], _TOOLS: [value], _ENVIRONMENT: {"name": value}}
    return json.dumps(forms[key]) if key in forms else value
