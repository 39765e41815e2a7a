"""The table of commands, and what turns a user's mistake into a few lines and an exit status.

A command's module is imported only when it runs, so those that need no torch answer at once.
"""

import pkgutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from omni.app.run.stops.causes import out_of_disk
from omni.app.run.stops.stopping import Stopped, leave_marker
from omni.app.run.terminal import show_error
from omni.modules.errors import OmniError


class Command(NamedTuple):
    """A row of the table. The function takes the command's arguments, and may return an exit status."""

    function: str  # below `omni.app`
    summary: str


COMMANDS = {
    "doctor": Command(
        "doctor.command:main", "Tell whether this machine or SLURM allocation can train, without a download."
    ),
    "check": Command("check.command:main", "Find bad rows, media and rewards before a run, without loading weights."),
    "prepare": Command("prepare:main", "Download a recipe's models and data, for a cluster without a network."),
    "fit": Command("fit:main", "Train a model with GRPO, or by supervised fine-tuning."),
    "validate": Command("fit:validate", "Measure reward and accuracy on the validation data."),
    "eval": Command(
        "evaluation.command:main", "Evaluate a model or a run, with confidence intervals and pass@k, or compare two."
    ),
    "report": Command("report.page:main", "Write one HTML page about runs: curves, warnings and rollouts."),
    "accept": Command("evaluation.accept:main", "Check a run against its recipe's acceptance thresholds."),
    "export": Command("export.command:main", "Write a run's checkpoint as a Hugging Face folder."),
    "average": Command("export.command:average", "Write the mean of several checkpoints as a Hugging Face folder."),
    "plan": Command("memory.command:main", "Work out the memory and disk that `omni fit` would need."),
    "serve": Command("serve.command:main", "Start a vLLM server for `--model.engine server`."),
    "slurm": Command("slurm.command:main", "Submit `omni fit` as a SLURM job that requeues itself."),
}
_WITHOUT_TORCH = ("doctor", "report", "accept")
_ON_SEVERAL_RANKS = ("check", "fit", "validate", "eval")


def run(arguments: Sequence[str]) -> int:
    """Run the command that the first argument names, and return its exit status."""
    name, *rest = arguments
    function = pkgutil.resolve_name(f"omni.app.{COMMANDS[name].function}")
    try:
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


def _using_libraries(name: str) -> AbstractContextManager[None]:
    from omni.app.run.libraries import using_libraries  # only here, because it imports torch

    return using_libraries(on_several_ranks=name in _ON_SEVERAL_RANKS)
