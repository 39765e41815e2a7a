"""Checkpoints as plain tensors by name, whatever wrote them.

A sharded checkpoint is a folder. `trainer.pt` is the Lightning checkpoint with an empty (meta) tensor in place of each
sharded one. The ranks' rows of those are in `*.safetensors`, under keys of the form `PATH@FIRST_ROW`.
"""

import itertools
import os
import pickle
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import OmniError, require
from omni.modules.sharding.meshes import is_first_copy

_OUTLINE = "trainer.pt"
_FILE_BYTES = 2 << 30  # a file's tensors are in host memory together


def own_rows(tensor: DTensor) -> range:
    """The rows of a sharded tensor that this rank holds."""
    shape, offset = compute_local_shape_and_global_offset(tensor.shape, tensor.device_mesh, tensor.placements)
    return range(offset[0], offset[0] + shape[0])


@dataclass(frozen=True)
class Gatherable:
    """A float32 tensor that all ranks assemble together, when its turn to be written comes."""

    shape: torch.Size
    gather: Callable[[], Tensor]


def write_shards(checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> None:
    """Write this rank's rows of every tensor, and on the first rank the outline. All ranks must call this."""
    pending: dict[str, Tensor] = {}
    files = itertools.count()
    failures = []

    def flush() -> None:
        path = folder / f"rank-{ranks.index:05d}-{next(files):03d}.safetensors"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            save_file(pending, path)
            sync_to_disk(path)
        except (OSError, SafetensorError) as error:  # raised last: the other ranks need this one to go on gathering
            failures.append(error)
        pending.clear()

    def store(path: str, tensor: Tensor | Gatherable) -> Tensor:
        if isinstance(tensor, DTensor):
            start = own_rows(tensor).start
            piece = tensor.to_local() if is_first_copy(tensor) else tensor.to_local()[:0]
        elif isinstance(tensor, Tensor):
            return tensor
        elif tensor.shape:
            start, stop = (tensor.shape[0] * index // ranks.count for index in (ranks.index, ranks.index + 1))
            piece = tensor.gather()[start:stop]
        else:
            return tensor.gather().cpu()
        if len(piece):
            pending[f"{path}@{start}"] = piece.detach().to("cpu", copy=True)
        if sum(held.nbytes for held in pending.values()) >= _FILE_BYTES:
            flush()
        return torch.empty(tensor.shape, dtype=piece.dtype, device="meta")

    outline = _map_tensors(store, checkpoint)
    flush()
    if failures:
        raise failures[0]
    if ranks.index == 0:
        torch.save(outline, folder / _OUTLINE)
        sync_to_disk(folder / _OUTLINE)


def sync_to_disk(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


class StoredCheckpoint:
    """Opens a checkpoint file or folder without reading its tensors, and refuses one that is not whole."""

    def __init__(self, path: Path) -> None:
        self._pieces: dict[str, list[tuple[range, Path, str]]] = {}
        try:
            file = path / _OUTLINE if path.is_dir() else path
            require(zipfile.is_zipfile(file), f"{file.name} is missing or cut off")
            self.outline: dict[str, Any] = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            for shard in sorted(path.glob("*.safetensors")):
                self._index(shard)
            _map_tensors(self._check_whole, self.outline)
        except (OmniError, OSError, RuntimeError, SafetensorError, pickle.UnpicklingError) as error:
            cause = "it holds pickled objects" if isinstance(error, pickle.UnpicklingError) else error
            raise OmniError(f"{path} is not a usable checkpoint, such as checkpoints/step-N.ckpt ({cause}).") from error

    def weight(self, name: str, rows: range | None = None) -> Tensor:
        return self.read(f"state_dict/{name}", self.outline["state_dict"][name], rows)

    def moment(self, index: int, name: str, rows: range | None = None) -> Tensor:
        """One of Adam's moments for the trained weight of that index."""
        outline = self.outline["optimizer_states"][0]["state"][index][name]
        return self.read(f"optimizer_states/0/state/{index}/{name}", outline, rows)

    def read(self, path: str, outline: Tensor, rows: range | None = None) -> Tensor:
        """The tensor that stands at `path` of the outline, or some of its rows."""
        if not outline.is_meta:
            return outline if rows is None else outline[rows.start : rows.stop]
        rows = range(len(outline)) if rows is None else rows
        result = torch.empty(len(rows), *outline.shape[1:], dtype=outline.dtype)
        for held, file, key in self._pieces[path]:
            start = max(held.start, rows.start)
            stop = min(held.stop, rows.stop)
            if start < stop:
                with safe_open(file, "pt") as tensors:
                    piece = tensors.get_slice(key)[start - held.start : stop - held.start]
                result[start - rows.start : stop - rows.start] = piece
        return result

    def whole(self) -> dict[str, Any]:
        """The checkpoint with all its tensors, as one device would have written it."""
        return _map_tensors(self.read, self.outline)

    def _index(self, file: Path) -> None:
        with safe_open(file, "pt") as tensors:
            for key in tensors.keys():  # noqa: SIM118 (not a dict)
                path, _, start = key.rpartition("@")
                held = range(int(start), int(start) + tensors.get_slice(key).get_shape()[0])
                self._pieces.setdefault(path, []).append((held, file, key))

    def _check_whole(self, path: str, outline: Tensor) -> Tensor:
        if outline.is_meta:
            stored = sum(len(held) for held, _, _ in self._pieces.get(path, ()))
            require(stored == len(outline), f"it has {stored} of the {len(outline)} rows of {path}")
        return outline


def _map_tensors(function: Callable[[str, Any], Tensor], value: Any, path: str = "") -> Any:
    """A copy of nested dicts and lists, in which `function` of its path and itself replaces each tensor."""

    def children(items: Any) -> Iterator[tuple[Any, Any]]:
        return ((key, _map_tensors(function, item, f"{path}/{key}".lstrip("/"))) for key, item in items)

    if isinstance(value, dict):
        return dict(children(value.items()))
    if isinstance(value, list):
        return [item for _, item in children(enumerate(value))]
    return function(path, value) if isinstance(value, Tensor | Gatherable) else value
