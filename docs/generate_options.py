"""Writes options.md from the parser of `omni fit`, and migration-options.md from the table of other tools' options.

Run it after changing either: python docs/generate_options.py
"""

import inspect
import json
import re
from argparse import SUPPRESS
from collections.abc import Iterable
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from jsonargparse import ArgumentParser
from lightning.pytorch import Trainer

from omni.app.options.advice import other_tools
from omni.app.options.flags import make_parser
from omni.app.run.acceptance import Threshold
from omni.datamodules import DatasetSettings, RewardSettings

PAGE = Path(__file__).with_name("options.md")
MIGRATION_PAGE = Path(__file__).with_name("migration-options.md")

_INTRODUCTION = """\
# Options

<!-- Generated from the code. Change the option's docstring, then run: python docs/generate_options.py -->

These are the options of `omni fit`, with the defaults that apply where no [recipe](configuration.md#recipes) sets them.
The option `group_size` under `model.rollout` is the flag `--model.rollout.group_size`, or the same keys nested in YAML.
`omni fit --help-all` prints them too. For the other commands' own flags, run `omni COMMAND --help`."""

_MIGRATION = """\
# The options of TRL, verl and NeMo RL

<!-- Generated from app/options/advice/other_tools.yaml. Change that, then run: python docs/generate_options.py -->

These tables give Omni's option for each of theirs. [Coming from TRL, verl or NeMo RL](migration.md) covers losses,
rewards and data, and [Options](options.md) has Omni's defaults, which may differ from theirs.

You need not look them up. Give `omni fit` their names, as flags, as `key=value` or in a recipe, and it answers with the
rows below:

```text
$ omni fit --config gsm8k.yaml --num_generations 16 actor_rollout_ref.actor.optim.lr=1e-5
error: `--num_generations` is not an option. It is TRL's. Did you mean `--model.rollout.group_size`?
`actor_rollout_ref.actor.optim.lr` is not an option. It is verl's. Did you mean `--model.optimizer.learning_rate`?
```

TRL's names are those of `GRPOConfig`, `ModelConfig` and its GRPO script in version 1.20, and a few of earlier versions.
A name of verl or NeMo RL also stands for the keys below it, unless they have a row of their own."""

_TRAINER = """\
## trainer

These are the arguments of [Lightning's Trainer](https://lightning.ai/docs/pytorch/stable/common/trainer.html). Omni
changes the defaults below, and adds [strategies](clusters.md#strategies). In place of `gradient_clip_val` and
`accumulate_grad_batches`, use `max_grad_norm` and `rollouts_per_update` under `model.optimizer`.
`omni fit --help trainer` says what each argument does in a run of Omni."""

# Options that hold a list or a mapping of these classes. The parser does not list their keys.
_ENTRIES: dict[type, tuple[str, str]] = {
    DatasetSettings: ("data set", "A named entry of `data.train` or `data.val`."),
    RewardSettings: ("reward", "An entry of `data.rewards`, or of a data set's `rewards`."),
    Threshold: ("threshold", "An entry of `acceptance`."),
}


def page() -> str:
    """The whole text of options.md."""
    groups: dict[str, list[Any]] = {"": []}
    for option in fit_options():
        groups.setdefault(option.dest.rpartition(".")[0], []).append(option)
    trainer = groups.pop("trainer")

    sections = [_INTRODUCTION]
    for group, options in groups.items():
        sections += [f"## {group or 'Top level'}", _table(options)]
    sections += [_TRAINER, _changed_defaults(trainer)]
    for entry, (name, place) in _ENTRIES.items():
        parser = ArgumentParser()
        parser.add_class_arguments(entry)
        sections += [f"## A {name}", place, _table(_options(parser))]
    return "\n\n".join(sections) + "\n"


def migration_page() -> str:
    """The whole text of migration-options.md."""
    sections = [_MIGRATION]
    for heading, rows in other_tools.sections().items():
        lines = [f"| {' | '.join(other_tools.TOOLS.values())} | Omni | Note |", "|---|---|---|---|---|"]
        for row in rows:
            theirs = [_names(row.names.get(tool, [])) for tool in other_tools.TOOLS]
            note = row.note.replace("docs/migration.md", "[migration.md](migration.md)")
            lines.append(f"| {' | '.join([*theirs, _names(row.omni) or row.verdict.capitalize(), note])} |")
        sections += [f"## {heading}", "\n".join(lines)]
    return "\n\n".join(sections) + "\n"


def _names(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def fit_options() -> list[Any]:
    """The parser's action for each option of `omni fit`."""
    return _options(make_parser())


def _options(parser: ArgumentParser) -> list[Any]:
    """The actions that take a typed value. The others print help, or load a file."""
    return [action for action in parser._actions if hasattr(action, "_typehint") and action.default != SUPPRESS]


def _table(options: Iterable[Any]) -> str:
    lines = ["| Option | Type | Default | Meaning |", "|---|---|---|---|"]
    for option in options:
        is_required = option.default is None and NoneType not in get_args(option._typehint)
        default = "required" if is_required else _value(option.default)
        meaning = re.sub(r"\s+", " ", option.help).replace("%%", "%").replace("|", r"\|")
        lines.append(f"| `{option.dest.rpartition('.')[2]}` | {_type(option._typehint)} | {default} | {meaning} |")
    return "\n".join(lines)


def _changed_defaults(options: Iterable[Any]) -> str:
    lightning = inspect.signature(Trainer).parameters
    lines = ["| Option | Omni's default | Lightning's |", "|---|---|---|"]
    for option in options:
        name = option.dest.removeprefix("trainer.")
        if option.default != lightning[name].default:
            lines.append(f"| `{name}` | {_value(option.default)} | {_value(lightning[name].default)} |")
    return "\n".join(lines)


def _value(value: object) -> str:
    """As it is written in a recipe."""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _type(hint: Any) -> str:
    """A type in words, such as `list of str or null`."""
    origin = get_origin(hint)
    arguments = get_args(hint)
    if origin in (Union, UnionType):
        return "any" if Any in arguments else " or ".join(map(_type, arguments))
    if origin is Literal:
        return " or ".join(map(_value, arguments))
    if origin is list:
        return f"list of {_type(arguments[0])}"
    if origin is tuple:
        return f"[{', '.join(map(_type, arguments))}]"
    if origin is dict:
        values = _type(arguments[1])
        return "mapping" if values == "any" else f"mapping of names to {values}"
    if hint in _ENTRIES:
        name = _ENTRIES[hint][0]
        return f"[{name}](#a-{name.replace(' ', '-')})"
    return "null" if hint is NoneType else hint.__name__.lower()


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
    MIGRATION_PAGE.write_text(migration_page(), encoding="utf-8")
