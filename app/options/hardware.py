"""What a recipe needs of the machine, and what the machine has."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from omni.modules.errors import require


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the recipe needs."""

    gpus: int = 0
    """GPUs over all nodes. 0 skips the check."""
    gpu_memory_gb: float = 0
    """Memory of each."""
    check_memory: bool = True
    """Stop before the download if the run's memory plan cannot fit this machine. False only warns."""

    def check(self, nodes: int) -> None:
        """Stop a large recipe on a small machine before anything is downloaded."""
        if not self.gpus:
            return
        sizes = [size / 1e9 for size in gpu_memories()]
        found = f"{len(sizes)} of {min(sizes):.0f} GB on each of {nodes} nodes" if sizes else "no GPU"
        require(
            len(sizes) * nodes >= self.gpus and min(sizes) >= self.gpu_memory_gb,
            f"This recipe needs {self.gpus} GPUs of {self.gpu_memory_gb:g} GB, but this run has {found}.\n"
            "  To try its data and algorithm on a tiny model, add:  --config tiny.yaml\n"
            "  To train a small real model on one device, use:      --config demo.yaml  or  --config clevr-small.yaml\n"
            "  To train a model of your choice on one GPU, add:     --config one-gpu.yaml --model.name_or_path NAME\n"
            "  If you have made the recipe smaller yourself, add:   --hardware.gpus 0",
        )


def gpu_memories() -> list[int]:
    """The bytes of each visible GPU."""
    import torch  # only here, so that options are read without it

    return [torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count())]


def host_memory_limit(root: Path = Path("/")) -> int:
    """The bytes that this process may use: the physical memory, or less in a container or a SLURM job."""
    limits = [psutil.virtual_memory().total]
    for file in _cgroup_limit_files(root):
        with suppress(OSError, ValueError):  # a group without a limit has no such file, or says `max`
            limits.append(int(file.read_text(encoding="utf-8")))
    return min(limits)


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """The files that limit this process's cgroup and all above it. SLURM limits the job, and runs a task lower down."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text(encoding="utf-8").splitlines() if membership.exists() else ():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            if not controllers:  # cgroup v2
                yield root / "sys/fs/cgroup" / level / "memory.max"
            elif "memory" in controllers.split(","):
                yield root / "sys/fs/cgroup/memory" / level / "memory.limit_in_bytes"
