"""Runs a command, and turns a user's mistake into a few lines and an exit status."""

import logging
import sys
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial

import datasets
import torch
import transformers

from omni.app import prepare
from omni.app.check import command as check
from omni.app.cli import OmniCLI
from omni.app.evaluation import command as evaluation
from omni.app.export import command as export
from omni.app.memory import command as plan
from omni.app.run.failures import MISTAKES, ending_together, report
from omni.app.run.stopping import Stopped, leave_marker
from omni.app.serve import command as serve
from omni.app.slurm import command as slurm

_COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    "average": partial(export.main, "average"),
    "check": check.main,
    "eval": evaluation.main,
    "export": partial(export.main, "export"),
    "plan": plan.main,
    "prepare": prepare.main,
    "serve": serve.main,
    "slurm": slurm.main,
}
_ON_SEVERAL_RANKS = ("check", "eval", "fit", "validate")


def run(arguments: Sequence[str]) -> int:
    _quiet_libraries()
    command, *rest = arguments
    try:
        with ending_together() if command in _ON_SEVERAL_RANKS else nullcontext():
            if command in _COMMANDS:
                _COMMANDS[command](rest)
            else:
                OmniCLI(arguments)
    except MISTAKES as error:
        report(error)
        return 1
    except Stopped as stop:
        return stop.exit_status
    if command == "fit":
        leave_marker(0)
    return 0


def _quiet_libraries() -> None:
    ours = logging.getLogger("omni")
    if not ours.handlers:
        ours.addHandler(logging.StreamHandler())
        ours.setLevel(logging.INFO)
        ours.propagate = False
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    # Libraries' notices about each other and about their own defaults, on which a user cannot act.
    warnings.filterwarnings(
        "ignore", message=r".*(LeafSpec|Total length of `list`|`srun` command is available|torch.distributed.reduce_op)"
    )
    logging.getLogger("transformers.configuration_utils").addFilter(
        lambda record: not any(word in record.getMessage() for word in ("torch_dtype", "pad_token_id must be"))
    )
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()
        datasets.disable_progress_bars()
    if not torch.cuda.is_available():  # its advice to install CUDA kernels
        logging.getLogger("transformers.integrations.hub_kernels").setLevel(logging.ERROR)
