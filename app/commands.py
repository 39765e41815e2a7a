"""The table of commands, and what turns a user's mistake into a few lines and an exit status.

A command's module is imported only when it runs, so help and mistakes in the arguments are answered without torch.
"""

import logging
import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from omni.app.run.stops.causes import out_of_disk
from omni.app.run.stops.stopping import Stopped, leave_marker
from omni.app.run.terminal import show, show_error
from omni.modules.errors import OmniError


class Command(NamedTuple):
    """A row of the table. The function takes the command's arguments, and may return an exit status."""

    function: str  # below `omni.app`
    summary: str
    flags: str | None = None  # the function that makes the argparse parser of its own flags, in a file without torch
    # Whether its other arguments are options of `omni fit`. `partial` ones lie over those of a run.
    options: Literal["whole", "partial"] | None = None


COMMANDS = {
    "doctor": Command(
        "doctor.command:main", "Tell whether this machine or SLURM allocation can train, without a download."
    ),
    "check": Command(
        "check.command:main",
        "Find bad rows, media and rewards before a run, without loading weights.",
        flags="check.flags:make_parser",
        options="whole",
    ),
    "prepare": Command(
        "prepare:main", "Download a recipe's models and data, for a cluster without a network.", options="whole"
    ),
    "fit": Command("fit:main", "Train a model with GRPO, or by supervised fine-tuning.", options="whole"),
    "validate": Command("fit:validate", "Measure reward and accuracy on the validation data.", options="whole"),
    "eval": Command(
        "evaluation.command:main",
        "Evaluate a model or a run, with confidence intervals and pass@k, or compare two.",
        flags="evaluation.flags:make_parser",
        options="partial",
    ),
    "chat": Command("evaluation.chat.command:main", "Talk to a model or a run, with text and media."),
    "report": Command("report.page:main", "Write one HTML page about runs: curves, warnings and rollouts."),
    "accept": Command("evaluation.accept:main", "Check a run against its recipe's acceptance thresholds."),
    "export": Command(
        "export.command:main", "Write a run's checkpoint as a Hugging Face folder.", flags="export.flags:export_parser"
    ),
    "average": Command(
        "export.command:average",
        "Write the mean of several checkpoints as a Hugging Face folder.",
        flags="export.flags:average_parser",
    ),
    "plan": Command("memory.command:main", "Work out the memory and disk that `omni fit` would need.", options="whole"),
    "serve": Command(
        "serve.command:main",
        "Start a vLLM server for `--model.engine server`.",
        flags="serve.flags:make_parser",
        options="whole",
    ),
    "slurm": Command(
        "slurm.command:main",
        "Submit `omni fit` as a SLURM job that requeues itself.",
        flags="slurm.flags:make_parser",
        options="whole",
    ),
}
_WITHOUT_TORCH = ("doctor", "chat", "report", "accept")
_ON_SEVERAL_RANKS = ("check", "fit", "validate", "eval")


def run(arguments: Sequence[str], checks_first: bool = False) -> int:
    """Run the command that the first argument names, and return its exit status.

    With `checks_first`, the arguments are also read before the command's imports, which take many seconds.
    """
    name, *rest = arguments
    try:
        _answer_help(name, rest)
        if checks_first:
            _check_arguments(name, rest)
        function = pkgutil.resolve_name(f"omni.app.{COMMANDS[name].function}")
        with nullcontext() if name in _WITHOUT_TORCH else _using_libraries(name):
            status = function(rest)
    except OmniError as error:
        show_error(error)
        return 1
    except OSError as error:
        if not (explained := out_of_disk(error)):
            raise
        show_error(explained)
        return 1
    except Stopped as stop:
        return stop.exit_status
    if name == "fit":  # only now, when no other rank's failure can end this process any more
        leave_marker(0)
    return status or 0


def _answer_help(name: str, arguments: Sequence[str]) -> None:
    """Print help on the options of `omni fit` and exit, if that is asked for. A command's own parser has its own."""
    command = COMMANDS[name]
    asking = [index for index, argument in enumerate(arguments) if argument.partition("=")[0] in ("-h", "--help")]
    wants_all = bool({"--help-all", "--help_all"} & set(arguments))
    if command.options is None or not (wants_all or (asking and command.flags is None)):
        return
    from omni.app.options.advice import help as pages
    from omni.app.options.flags import make_parser

    parser = make_parser(_trainer_command(name))
    if wants_all:
        show(pages.whole_page(parser))
        raise SystemExit(0)
    asked, following = [*arguments, ""][asking[0] : asking[0] + 2]
    topic = asked.partition("=")[2] or ("" if following.startswith("-") else following)
    show(pages.topic_page(parser, topic) if topic else pages.short_page(parser, name, command.summary))
    raise SystemExit(0)


def _check_arguments(name: str, arguments: Sequence[str]) -> None:
    """Raise for a mistake that shows without torch, and exit after printing help or the configuration."""
    command = COMMANDS[name]
    own = pkgutil.resolve_name(f"omni.app.{command.flags}")() if command.flags else None
    if command.options is None:
        if own is not None:
            own.parse_args(arguments)
        return
    if command.options == "partial" and arguments and not arguments[0].startswith("-"):
        arguments = arguments[1:]  # the run, whose name may look like `key=value`
    rest = arguments if own is None else own.parse_known_args(arguments)[1]
    from omni.app.options.reading import check_keys, check_options

    check = check_options if command.options == "whole" else check_keys
    logging.disable()  # the command reads its options again, and remarks on them then
    try:
        check(rest, _trainer_command(name))
    finally:
        logging.disable(logging.NOTSET)


def _trainer_command(name: str) -> Literal["fit", "validate"] | None:
    if name == "fit":
        return "fit"
    return "validate" if name in ("validate", "eval") else None


def _using_libraries(name: str) -> AbstractContextManager[None]:
    from omni.app.run.libraries import using_libraries  # only here, because it imports torch

    return using_libraries(on_several_ranks=name in _ON_SEVERAL_RANKS)
