"""Where this process stands among the tasks that srun has started."""

import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Task:
    rank: int
    count: int
    rank_on_node: int
    nodes: int


def srun_task() -> Task | None:
    """None unless srun has started several. A batch script, or a shell in an allocation, is one process."""
    count = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    if count == 1:
        return None
    return Task(
        rank=int(os.environ["SLURM_PROCID"]),
        count=count,
        rank_on_node=int(os.environ["SLURM_LOCALID"]),
        nodes=int(os.environ["SLURM_STEP_NUM_NODES"]),
    )
