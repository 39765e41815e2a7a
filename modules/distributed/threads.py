"""How many CPU threads a rank computes with. An offloaded optimizer and the processing of media depend on them."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

log = logging.getLogger(__name__)

_CPU_QUOTA = Path("/sys/fs/cgroup/cpu.max")


def core_share(ranks_on_node: int) -> int:
    """The cores that this rank may use: its part of what SLURM, a container and the CPU affinity allow."""
    own = _cores_of_process()
    # srun may bind each rank to cores of its own. Under other launchers, all ranks have the same ones.
    shared = int(os.environ.get("SLURM_CPUS_ON_NODE", own)) if _are_ranks_srun_tasks() else own
    shared = min(shared, _container_quota() or shared)
    return max(1, min(own, shared // ranks_on_node))


def take_core_share(ranks_on_node: int) -> int:
    """Give torch this rank's share of the cores, unless the user has set OMP_NUM_THREADS. Returns the threads."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    # torchrun, and enroot's PyTorch hook under srun, set the variable to 1 by themselves.
    if chosen == "1" and (torch.distributed.is_torchelastic_launched() or _are_ranks_srun_tasks()):
        torch.set_num_threads(core_share(ranks_on_node))
    elif not chosen:  # torch's own count is lower where cores have two hardware threads
        torch.set_num_threads(min(torch.get_num_threads(), core_share(ranks_on_node)))
    return torch.get_num_threads()


def set_up_threads(rank: int, ranks_on_node: int) -> None:
    """At the start of a run: take this rank's share of the cores, and let the first rank say what it is."""
    count = take_core_share(ranks_on_node)
    if rank == 0:
        log.info("CPU threads of each rank: %d. Cores for each: %d.", count, core_share(ranks_on_node))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Compute with this many threads within the block, and afterwards with as many as before, whatever it set."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cores_of_process() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS has no affinity
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _are_ranks_srun_tasks() -> bool:
    """False where srun starts one task on each node, which then starts the ranks."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > int(os.environ.get("SLURM_STEP_NUM_NODES", 1))


def _container_quota() -> int | None:
    """The cores' worth of time that a container gets, which it may spend on any of the machine's."""
    if not _CPU_QUOTA.exists():
        return None
    quota, period = _CPU_QUOTA.read_text().split()
    return None if quota == "max" else max(1, int(quota) // int(period))
