"""Stops a large recipe on a small machine before anything is downloaded."""

from dataclasses import dataclass

import torch

from omni.modules.errors import require


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What the recipe needs."""

    gpus: int = 0
    """GPUs over all nodes. 0 skips the check."""
    gpu_memory_gb: float = 0
    """Memory of each."""

    def check(self, nodes: int) -> None:
        if not self.gpus:
            return
        sizes = [
            torch.cuda.get_device_properties(index).total_memory / 1e9 for index in range(torch.cuda.device_count())
        ]
        found = f"{len(sizes)} of {min(sizes):.0f} GB on each of {nodes} nodes" if sizes else "no GPU"
        require(
            len(sizes) * nodes >= self.gpus and min(sizes) >= self.gpu_memory_gb,
            f"This recipe needs {self.gpus} GPUs of {self.gpu_memory_gb:g} GB, but this run has {found}.\n"
            "  To try its data and algorithm on a tiny model, add:  --config tiny.yaml\n"
            "  To train a small real model on one device, use:      --config demo.yaml  or  --config clevr-small.yaml\n"
            "  If you have made the recipe smaller yourself, add:   --hardware.gpus 0",
        )
