"""Writes a whole model: the base model's files, with the trained tensors in the place of its own."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from omni.modules.common.tensor_files import write_safetensors
from omni.modules.errors import require
from omni.modules.families.loading import model_folder, weight_files
from omni.modules.methods.export.result import TrainingResult
from omni.modules.methods.export.side_files import WEIGHTS_INDEX, read_json, write_json
from omni.modules.methods.export.trained_weights import MergedAdapters, TrainedWeights, check_finite


class WholeModel:
    """The weights of an export that needs no other model. It holds one file and one layer in memory at a time."""

    def __init__(self, result: TrainingResult, float32: bool) -> None:
        family = result.family
        self._result = result
        self._float32 = float32
        self._files = weight_files(model_folder(family.path))
        if result.lora.rank:
            self._weights: TrainedWeights = MergedAdapters(family, result.weights, result.lora)
        else:
            self._weights = TrainedWeights(family, result.weights)

    def remarks(self) -> list[str]:
        """What the user should know before the writing begins."""
        if self._float32 or not self._has_16_bit_weights():
            return []
        if self._result.lora.rank:
            return [
                "Merging into 16-bit weights rounds small adapters away. --adapter or --float32 keeps them; in Python, "
                "adapter=True or float32=True."
            ]
        if self._result.history.precision == "32-true":
            return ["The run computed in float32, and 16-bit weights round small updates away. --float32 keeps them."]
        return []

    def write(self, folder: Path) -> None:
        """Add the weights to a folder that has the side files."""
        unplaced = self._weights.names()
        total = sum(self._write_file(file, folder, unplaced) for file in self._files)
        require(
            not unplaced, f"The source model has no place for {len(unplaced)} trained tensors: {sorted(unplaced)[:3]}."
        )
        if (index := folder / WEIGHTS_INDEX).exists():
            content = read_json(index)
            write_json(index, content | {"metadata": {**content.get("metadata", {}), "total_size": total}})
        if self._float32:
            write_json(folder / "config.json", _as_float32(read_json(folder / "config.json")))

    def _write_file(self, file: Path, folder: Path, unplaced: set[str]) -> int:
        """Copy one file of the source, and strike its trained tensors from `unplaced`. Returns its size."""
        tensors = {}
        with safe_open(file, "pt") as source:
            for name in source.keys():  # noqa: SIM118 (not a dict)
                original = source.get_tensor(name)
                dtype = torch.float32 if self._float32 and original.is_floating_point() else original.dtype
                if (trained := self._weights.replace(name, original)) is None:
                    tensors[name] = original.to(dtype)
                    continue
                require(trained.shape == original.shape, f"{name} in {file} has changed its shape since the run began.")
                tensors[name] = trained.to(dtype, copy=True).contiguous()
                check_finite(name, tensors[name])
                unplaced.discard(name)
            write_safetensors(tensors, folder / file.name, source.metadata() or {"format": "pt"})
        return sum(tensor.nbytes for tensor in tensors.values())

    def _has_16_bit_weights(self) -> bool:
        trained = self._weights.names()
        for file in self._files:
            with safe_open(file, "pt") as source:
                if any(source.get_slice(name).get_dtype() != "F32" for name in trained.intersection(source.keys())):
                    return True
        return False


def _as_float32(config: dict[str, Any]) -> dict[str, Any]:
    nested = {name: _as_float32(value) for name, value in config.items() if isinstance(value, dict)}
    return config | nested | {name: "float32" for name in ("dtype", "torch_dtype") if name in config}
