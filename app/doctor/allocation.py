"""Where this process stands among the tasks that srun has started."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class SrunTask:
    """One of the `count` processes that srun has started on `nodes` nodes."""

    rank: int
    count: int
    rank_on_node: int
    nodes: int


def srun_task() -> SrunTask | None:
    """This process's task, or None unless srun has started several. A batch script or a shell is one process."""
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if count == 1:
        return None
    return SrunTask(
        rank=int(os.environ["SLURM_PROCID"]),
        count=count,
        rank_on_node=int(os.environ["SLURM_LOCALID"]),
        nodes=int(os.environ["SLURM_STEP_NUM_NODES"]),
    )
