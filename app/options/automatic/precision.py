"""What `trainer.precision: auto` stands for."""

from typing import Any

import torch

from omni.app.run.folder import RunFolder

AUTO = "auto"
FLOAT32 = "32-true"
BFLOAT16 = "bf16-mixed"
_SYNONYMS = {"None": FLOAT32, "32": FLOAT32, "bf16": BFLOAT16}


def canonical(precision: Any) -> str:
    """The one spelling of a precision for which Lightning has several. Null means float32."""
    return _SYNONYMS.get(str(precision), str(precision))


def default_precision(accelerator: Any, needs_gpus: bool) -> str:
    """The precision of a new run: bf16 on GPUs that compute in it. `needs_gpus` stands in for GPUs on a login node."""
    if accelerator not in ("auto", "gpu", "cuda"):
        return FLOAT32
    if not torch.cuda.is_available():
        return BFLOAT16 if needs_gpus or accelerator != "auto" else FLOAT32
    generations = [torch.cuda.get_device_properties(index).major for index in range(torch.cuda.device_count())]
    return BFLOAT16 if min(generations) >= 8 else FLOAT32  # before Ampere, bf16 is only emulated


def stored_precision(folder: RunFolder) -> str | None:
    """The precision in which the run in this folder computes, or None if there is no run."""
    trainer = folder.read_config().get("trainer") if folder.config_file.is_file() else None
    if not isinstance(trainer, dict) or trainer.get("precision", AUTO) == AUTO:  # then it is the user's own recipe
        return None
    return canonical(trainer["precision"])
