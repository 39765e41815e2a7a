"""Checks that ranks can exchange tensors: one rank for each GPU here, or for each task under srun."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

import torch

from omni.app.doctor.allocation import SrunTask, srun_task
from omni.app.doctor.checks import Status, Verdict

_CPU_RANKS = 2


def collective(fit_options: Sequence[str]) -> Verdict:
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    task = srun_task()
    if task is not None and 0 < gpus <= task.rank_on_node:
        return Verdict(
            Status.FAILED,
            f"Task {task.rank_on_node} of this node sees only {gpus} GPUs. Every task must see all of its node's: use "
            "--gpus-per-node, not --gpus-per-task, and start one task for each GPU.",
        )
    with tempfile.TemporaryDirectory(prefix="omni-doctor-") as scratch:
        ranks = _local_ranks(gpus or _CPU_RANKS, Path(scratch)) if task is None else [_rank_of(task)]
        _run(ranks, "nccl" if gpus else "gloo", Path(scratch))
    count = len(ranks) if task is None else task.count
    place = "this machine" if task is None else {1: "one node"}.get(task.nodes, f"{task.nodes} nodes")
    if not gpus:
        return Verdict(Status.OK, f"{count} gloo ranks on {place} agree. NCCL was not checked, as there is no GPU.")
    if count == 1:
        return Verdict(Status.OK, "NCCL starts. With one GPU there is nothing to exchange.")
    return Verdict(Status.OK, f"{count} NCCL ranks on {place} agree.")


def _local_ranks(count: int, scratch: Path) -> list[dict[str, str]]:
    """The environment of each rank here. They meet through a file, and unless told otherwise talk over loopback."""
    loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {}
    shared = loopback | dict(os.environ) | {"WORLD_SIZE": str(count), "RENDEZVOUS": (scratch / "store").as_uri()}
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]


def _rank_of(task: SrunTask) -> dict[str, str]:
    """The environment of this task's rank, which meets the others at the address that a run would use."""
    from lightning.fabric.plugins.environments import SLURMEnvironment  # slow to import, and only needed here

    slurm = SLURMEnvironment()
    return dict(os.environ) | {
        "WORLD_SIZE": str(task.count),
        "RENDEZVOUS": f"tcp://{slurm.main_address}:{slurm.main_port}",
        "RANK": str(task.rank),
        "LOCAL_RANK": str(task.rank_on_node),
    }


def _run(ranks: Sequence[dict[str, str]], backend: str, scratch: Path) -> None:
    """Runs the ranks, and raises as soon as one fails, since the others would wait. The time limit ends a hang."""
    with ExitStack() as stack:
        running = {}
        for environment in ranks:
            log = scratch / environment["RANK"]
            output = stack.enter_context(log.open("w"))
            command = [sys.executable, "-m", "omni.app.doctor.rank", backend]
            running[log] = subprocess.Popen(command, env=environment, stderr=output)
            stack.callback(running[log].kill)
        while running:
            time.sleep(0.1)
            for log in [log for log, process in running.items() if process.poll() is not None]:
                status = running.pop(log).returncode
                text = log.read_text(errors="replace")
                print(text, end="", file=sys.stderr)
                if status:
                    last_line = text.strip().rpartition("\n")[2] or f"exit status {status}"
                    raise RuntimeError(f"rank {log.name} failed with {last_line}")
