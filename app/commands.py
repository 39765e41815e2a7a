"""The table of commands, and what turns a user's mistake into a few lines and an exit status.

A command's module is imported only when it runs, so those that need no torch answer at once.
"""

import pkgutil
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple

from omni.app.run.stopping import Stopped, leave_marker
from omni.modules.errors import OmniError


class Command(NamedTuple):
    """A row of the table. The function takes the command's arguments, and may return an exit status."""

    summary: str
    function: str  # below `omni.app`
    needs: Literal["nothing", "torch", "ranks"]  # `ranks`: torch, and it may run on several ranks


COMMANDS = {
    "doctor": Command(
        "Tell whether this machine or SLURM allocation can train, without a download.", "doctor.command:main", "nothing"
    ),
    "check": Command(
        "Find bad rows, media and rewards before a run, without loading weights.", "check.command:main", "ranks"
    ),
    "prepare": Command(
        "Download a recipe's models and data, for a cluster without a network.", "prepare:main", "torch"
    ),
    "fit": Command("Train a model with GRPO, or by supervised fine-tuning.", "fit:main", "ranks"),
    "validate": Command("Measure reward and accuracy on the validation data.", "fit:validate", "ranks"),
    "eval": Command(
        "Evaluate a model or a run, with confidence intervals and pass@k, or compare two.",
        "evaluation.command:main",
        "ranks",
    ),
    "report": Command("Write one HTML page about runs: curves, warnings and rollouts.", "report.page:main", "nothing"),
    "accept": Command("Check a run against its recipe's acceptance thresholds.", "evaluation.accept:main", "nothing"),
    "export": Command("Write a run's checkpoint as a Hugging Face folder.", "export.command:main", "torch"),
    "average": Command(
        "Write the mean of several checkpoints as a Hugging Face folder.", "export.command:average", "torch"
    ),
    "plan": Command("Work out the memory and disk that `omni fit` would need.", "memory.command:main", "torch"),
    "serve": Command("Start a vLLM server for `--model.engine server`.", "serve.command:main", "torch"),
    "slurm": Command("Submit `omni fit` as a SLURM job that requeues itself.", "slurm.command:main", "torch"),
}


def run(arguments: Sequence[str]) -> int:
    """Run the command that the first argument names, and return its exit status."""
    name, *rest = arguments
    command = COMMANDS[name]
    function = pkgutil.resolve_name(f"omni.app.{command.function}")
    try:
        with _surroundings(command):
            status = function(rest)
    except OmniError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except Stopped as stop:
        return stop.exit_status
    if name == "fit":  # only now, when no other rank's failure can end this process any more
        leave_marker(0)
    return status or 0


def _surroundings(command: Command) -> AbstractContextManager[None]:
    if command.needs == "nothing":
        return nullcontext()
    from omni.app.run.libraries import using_libraries  # only here, because it imports torch

    return using_libraries(on_several_ranks=command.needs == "ranks")
