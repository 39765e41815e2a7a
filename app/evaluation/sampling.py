"""How an evaluation samples: its flags, what it stores of that, and how it says so. It imports no torch."""

import argparse
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from omni.app.run.records import Record
from omni.modules.settings.sampling import NO_FILTERS, Filters

_FILTERS = asdict(NO_FILTERS)
_DISTRIBUTION = ("temperature", *_FILTERS)  # validation has its own of each, as `val_NAME`
_FLAGS = (
    ("temperature", float, "T", "0 takes the likeliest tokens."),
    ("top_p", float, "P", "Keep the fewest likeliest tokens whose probabilities add up to P."),
    ("top_k", int, "K", "Keep the K likeliest tokens."),
    ("min_p", float, "P", "Keep the tokens that are at least P times as likely as the likeliest."),
    ("max_new_tokens", int, "N", "Limit on a response, over all its turns."),
    ("max_turns", int, "N", "With tools: how often the model may write in one response."),
)
NAMES = (*(name for name, *_ in _FLAGS), "stop")


def add_flags(parser: argparse.ArgumentParser) -> None:
    """For `omni eval` and `omni chat`. Each flag may also be written as the option of `omni fit` that it stands for."""
    group = parser.add_argument_group("sampling", "Each defaults to what the run's validation uses.")
    for name, kind, letter, text in _FLAGS:
        flag = f"--{name.replace('_', '-')}"
        group.add_argument(flag, type=kind, metavar=letter, help=text)
        spellings = {f"--{name}", f"--model.rollout.{name}"} - {flag}
        group.add_argument(*sorted(spellings), dest=name, type=kind, metavar=letter, help=argparse.SUPPRESS)
    group.add_argument("--stop", action="append", metavar="TEXT", help=r"Ends a response. Repeatable; \n is a newline.")


def with_flags(arguments: Sequence[str], flags: argparse.Namespace) -> list[str]:
    """The arguments, with the options of `omni fit` that these flags stand for."""
    values = {name: getattr(flags, name) for name in NAMES if getattr(flags, name) is not None}
    if values.get("temperature") == 0:  # the run's filters do not apply then
        values = _FILTERS | values
    return _with_options(arguments, values)


def _with_options(arguments: Sequence[str], values: Mapping[str, Any]) -> list[str]:
    """An option that the arguments have already stays as it is."""
    options = {f"--model.rollout.{'val_' * (name in _DISTRIBUTION)}{name}": value for name, value in values.items()}
    given = {argument.partition("=")[0] for argument in arguments}
    added = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options.items() if key not in given)
    return [*arguments, *added]


def sampling_record(
    temperature: float, filters: Filters, max_new_tokens: int, stop: Sequence[str], max_turns: int | None = None
) -> Record:
    """What predictions store under `sampling`. `max_turns` is given only where episodes are played."""
    record = {"temperature": temperature, **asdict(filters), "max_new_tokens": max_new_tokens, "stop": list(stop)}
    return record if max_turns is None else record | {"max_turns": max_turns}


def like_saved(arguments: Sequence[str], record: Mapping[str, Any]) -> list[str]:
    """The arguments, with the temperature and the filters of saved predictions where they set none."""
    return _with_options(arguments, {name: record[name] for name in _DISTRIBUTION})


def sampling_text(record: Mapping[str, Any]) -> str:
    """Such as `temperature 0.6, top_k 20, at most 1024 tokens`."""
    parts = [f"temperature {record['temperature']:g}" if record["temperature"] else "greedy"]
    parts += [f"{name} {record[name]:g}" for name, off in _FILTERS.items() if record[name] != off]
    parts.append(f"at most {record['max_new_tokens']} tokens")
    if "max_turns" in record:
        parts[-1] += f" in {record['max_turns']} turn{'s' * (record['max_turns'] != 1)}"
    if record["stop"]:
        parts.append(f"ending at {' or '.join(map(repr, record['stop']))}")
    return ", ".join(parts)
