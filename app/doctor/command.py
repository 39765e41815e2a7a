"""The command: its options, one line for each check, and the exit status. It imports no heavy library."""

import argparse
import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from omni.app.doctor.allocation import srun_task
from omni.app.doctor.checks import CHECKS, Check, Status
from omni.app.doctor.isolation import examine


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options, fit_options = parser.parse_known_args(arguments)
    if options.timeout is not None and not 0 < options.timeout <= 86400:
        parser.error("--timeout needs a number of seconds above 0, up to 86400.")
    task = srun_task()
    checks = [check for check in CHECKS if options.only is None or check.name in options.only]
    if task is not None and task.rank_on_node > 0:
        checks = [check for check in checks if check.is_per_task]
    if options.timeout is not None:
        checks = [replace(check, seconds=options.timeout) for check in checks]

    where = "" if task is None else f"{socket.gethostname()}, task {task.rank}: "
    counts: Counter[Status] = Counter()
    for verdict, check in zip(examine(checks, fit_options, options.verbose), checks, strict=True):
        counts[verdict.status] += 1
        print(f"{where}{verdict.status:<11}  {check.name:<13}  {' '.join(verdict.text.split())}", flush=True)
    if task is None or task.rank_on_node == 0:
        print(f"{where}{_summary(counts, checks)}")
    return 1 if counts[Status.FAILED] else 0


def _summary(counts: Counter[Status], checks: Sequence[Check]) -> str:
    if counts[Status.FAILED]:
        return f"This machine is not ready to train: {counts[Status.FAILED]} of {len(checks)} checks failed."
    outcome = "This machine can train" if len(checks) == len(CHECKS) else "No check failed"
    return (
        f"{outcome}. Passed: {counts[Status.OK]}. Warnings: {counts[Status.WARNING]}. "
        f"Not checked: {counts[Status.NOT_CHECKED]}."
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "omni doctor",
        description="Tells whether this machine can train, without a download. Under srun it checks the allocation.",
        epilog="With options of `omni fit`, such as --config, it compares the machine with that run's needs.",
        allow_abbrev=False,
    )
    names = [check.name for check in CHECKS]
    parser.add_argument("--only", nargs="+", choices=names, metavar="CHECK", help=f"Run some of: {', '.join(names)}.")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="Allow each check this long.")
    parser.add_argument("--verbose", action="store_true", help="Show the libraries' output and tracebacks.")
    return parser
