"""The help of the commands that take the options of `omni fit`: the main options, those of a group, or all."""

import json
import shutil
import textwrap
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from omni.app.options.advice import diagnostics
from omni.app.options.advice.values import in_words
from omni.app.options.flags import Parser

_WIDTHS = (60, 120)  # the least and the most that a page takes of a terminal


class MainOption(NamedTuple):
    """An option that the short help lists."""

    value: str  # what stands for its value
    meaning: str
    unset: str | None = None  # what its default amounts to, where that is no plain value


MAIN_OPTIONS = {
    "model.name_or_path": MainOption("NAME", "A Hugging Face model name or folder.", "required"),
    "data.train": MainOption("PATH", "A file, a folder or a hub name."),
    "data.val": MainOption("PATH", "The same, for validation.", "rows held out of data.train"),
    "data.rewards": MainOption("NAME", "A built-in reward, or file.py:name.", "by the data's layout"),
    "data.tools": MainOption("NAME", "A tool, such as zoom, or file.py:name.", "none"),
    "model.optimizer.learning_rate": MainOption("RATE", "The rate after warm-up."),
    "model.rollout.group_size": MainOption("N", "Responses sampled for each prompt."),
    "model.rollout.max_new_tokens": MainOption("N", "The most tokens of a response."),
    "data.prompts_per_step": MainOption("N", "Prompts in each step, over all devices."),
    "trainer.max_steps": MainOption("N", "Rounds of sampling and updating.", "one epoch"),
    "trainer.default_root_dir": MainOption("DIR", "The run folder; a run in it resumes.", "runs/RECIPES-HASH"),
    "model.lora.rank": MainOption("N", "Above 0, train LoRA adapters, not all weights."),
    "model.loss.kl_coefficient": MainOption("BETA", "Weight of the KL penalty."),
    "model.engine": MainOption("NAME", "What samples: auto, vllm, torch or server."),
    "trainer.devices": MainOption("N", "GPUs on each node."),
    "trainer.strategy": MainOption("NAME", "How they share the work, such as ddp or fsdp."),
}
_CONFIG = ("-c, --config FILE", "A recipe, on disk or shipped. A later one overrides.")
_PRINT_CONFIG = ("--print_config", "Print all values that these arguments give, and exit.")
_HELP = ("-h, --help [TOPIC]", "This page, or the options of one group or word.")
_HELP_ALL = ("--help-all", "Every option.")


def short_page(parser: Parser, command: str, summary: str) -> str:
    """What `--help` prints."""
    own = [("--ckpt_path PATH", parser.options()["ckpt_path"].help)] if command == "validate" else []
    groups = ", ".join(group for group in parser.groups or () if group != "model")
    return "\n\n".join(
        [
            f"usage: omni {command} [--config RECIPE.yaml ...] [--KEY VALUE ...]",
            _paragraph(summary),
            main_options(parser, [*own, _HELP, _HELP_ALL]),
            _paragraph(f"groups: {groups}", hanging=2),
            f"examples:\n  omni {command} --config gsm8k.yaml\n"
            f"  omni {command} --model.name_or_path MODEL --data.train rows.jsonl\n  omni {command} --help rollout",
            _paragraph(
                "`omni --help` lists the shipped recipes. Give an option of TRL, verl or NeMo RL, and Omni tells you "
                "its own name for it."
            ),
        ]
    )


def main_options(parser: Parser, further: Iterable[tuple[str, str]] = ()) -> str:
    """The table of the options that matter most, with their defaults."""
    actions = parser.options()
    rows = [
        (f"--{key} {option.value}", f"{option.meaning} [{option.unset or _shown(actions[key].default)}]")
        for key, option in MAIN_OPTIONS.items()
    ]
    return "main options, with [the default] where no recipe sets one:\n" + table(
        [_CONFIG, *rows, _PRINT_CONFIG, *further]
    )


def whole_page(parser: Parser) -> str:
    """What `--help-all` prints."""
    introduction = _paragraph(
        "These are all options of `omni fit`, with the defaults that apply where no recipe sets them. A flag that ends "
        "in + adds to a list. One that ends in .help explains the keys of an entry, or the arguments of the class "
        "that follows it. A group's own flag takes a YAML file or a mapping of its options."
    )
    flags = table([_CONFIG, _PRINT_CONFIG, _HELP, _HELP_ALL])
    return "\n\n".join([introduction, flags, *_sections(parser, list(parser.options()))])


def topic_page(parser: Parser, topic: str) -> str:
    """What `--help TOPIC` prints: a group, an option, or the options that have this word in their names."""
    word = topic.replace("-", "_")
    options = parser.options()
    keys = [key for key in options if f"{key}.".startswith(f"{word}.")] or [key for key in options if word in key]
    if not keys:
        diagnostics.check_keys([f"--{topic}"], parser.keys())  # which suggests one
    return "\n\n".join(_sections(parser, keys)) if keys else whole_page(parser)


def table(rows: Sequence[tuple[str, str]]) -> str:
    """Names in one column, and their meanings wrapped in another."""
    width = max(len(name) for name, _ in rows)
    return "\n".join(_paragraph(text, f"  {name:<{width}}  ", hanging=width + 4) for name, text in rows)


def _sections(parser: Parser, keys: Sequence[str]) -> list[str]:
    """A section for each group, with Omni's own before Lightning's."""
    actions = parser.options()
    titles = {name: _title(name, group.title) for name, group in (parser.groups or {}).items()}
    lines: dict[str, list[str]] = {}
    for key in sorted(keys, key=lambda key: (key.startswith("trainer."), "." not in key)):
        group = key.rpartition(".")[0]
        lines.setdefault(group, [titles.get(group, "Without a group")]).append(_entry(parser, key, actions[key]))
    return ["\n".join(section) for section in lines.values()]


def _title(group: str, meaning: str | None) -> str:
    return _paragraph(f"{group}: {meaning}") + f"\n  --{group} FILE"


def _entry(parser: Parser, key: str, action: Any) -> str:
    flags = [flag for flag in (f"--{key}", f"--{key}+", f"--{key}.help") if flag in parser._option_string_actions]
    default = "It is required." if key == "model.name_or_path" else f"Default: {_shown(action.default)}."
    text = f"{action.help.replace('%%', '%')} Takes {in_words(action._typehint)}. {default}"
    return f"  {', '.join(flags)}\n{_paragraph(text, ' ' * 6, hanging=6)}"


def _shown(value: object) -> str:
    """As it is written in a recipe."""
    return value if isinstance(value, str) else json.dumps(value).replace("e-0", "e-")


def _paragraph(text: str, start: str = "", hanging: int = 0) -> str:
    width = min(max(shutil.get_terminal_size((100, 0)).columns, _WIDTHS[0]), _WIDTHS[1])
    return textwrap.fill(
        " ".join(text.split()),
        width,
        initial_indent=start,
        subsequent_indent=" " * hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )
