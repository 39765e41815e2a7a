"""The commands whose results are in `stored/`."""

from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file

STORED = Path(__file__).with_name("stored")


@dataclass(frozen=True)
class StoredRun:
    options: str
    ranks: int = 1


_OMNI = "--config small.yaml"
_TEXT = f"{_OMNI} --model.name_or_path small-llama --data.train sums.jsonl --data.val_fraction 0.1"
_FSDP = "--trainer.devices 2 --trainer.strategy fsdp --model.sharding.expert_parallel_size 2"
_SERVER = "--model.engine server --model.rollout.max_age 1 --model.loss.importance_correction true"

RUNS = {
    "single-file": StoredRun(f"{_OMNI} --model.loss.kl_coefficient 0.1"),
    "fsdp": StoredRun(f"{_OMNI} {_FSDP}", ranks=2),
    "zero-3": StoredRun(f"{_OMNI} --trainer.devices 2 --trainer.strategy deepspeed_stage_3", ranks=2),
    "lora": StoredRun(f"{_OMNI} --config lora.yaml --model.lora.rank 2"),
    "sft": StoredRun(f"{_TEXT} --method sft"),
    "asynchronous": StoredRun(f"{_TEXT} {_SERVER} --trainer.default_root_dir runs/asynchronous"),
}
EVALUATION = "--against-step 0"


def fingerprints(export):
    """One number for each tensor of an exported model, which changes with any of its values or with their order."""
    found = {}
    for name, tensor in load_file(export / "model.safetensors").items():
        values = tensor.double().flatten()
        found[name] = float(values @ torch.arange(1, len(values) + 1, dtype=torch.float64).sin())
    return found
