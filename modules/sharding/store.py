"""Checkpoints as plain tensors by name, whatever wrote them.

A sharded checkpoint is a folder. `trainer.pt` is the Lightning checkpoint with an empty (meta) tensor in place of each
sharded one. The ranks' rows of those are in `*.safetensors`, under keys of the form `PATH@FIRST_ROW`.
`damage.py` has the checksums.
"""

import itertools
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from omni.modules.common.tensor_files import write_safetensors, write_torch_file
from omni.modules.distributed.gathering import full_shape, partitions_gathered
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.errors import OmniError, first_line, require
from omni.modules.sharding import damage
from omni.modules.sharding.meshes import is_first_copy

_OUTLINE = "trainer.pt"
_SHARDS_STEP = "step_of_shards"  # in an outline whose shards have checksums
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

    @classmethod
    def of_weight(cls, weight: Tensor) -> "Gatherable":
        """For a weight that ZeRO may hold in pieces."""

        def whole() -> Tensor:
            with partitions_gathered([weight]):
                return weight.detach().clone()

        return cls(full_shape(weight), whole)


def write_shards(checkpoint: dict[str, Any], folder: Path, ranks: Ranks) -> None:
    """Write this rank's rows of every tensor, and on the first rank the outline. All ranks must call this."""
    pending: dict[str, Tensor] = {}
    files = itertools.count()
    failures = []
    step = str(checkpoint.get("global_step"))

    def flush() -> None:
        path = folder / f"rank-{ranks.index:05d}-{next(files):03d}.safetensors"
        try:
            write_safetensors(pending, path, damage.shard_metadata(pending, step))
        except OSError as error:  # raised last: the other ranks need this one to go on gathering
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
            pending[f"{path}@{start}"] = piece.detach().to("cpu", copy=True).contiguous()
        if sum(held.nbytes for held in pending.values()) >= _FILE_BYTES:
            flush()
        return torch.empty(tensor.shape, dtype=piece.dtype, device="meta")

    outline = map_tensors(store, checkpoint)
    flush()
    if failures:
        raise failures[0]
    if ranks.index == 0:
        write_torch_file(outline | {_SHARDS_STEP: step}, folder / _OUTLINE)


def verify(path: Path, ranks: Ranks = ALONE, weights_only: bool = False) -> None:
    """Refuse a checkpoint that is not whole, or whose values do not match their checksums.

    All `ranks` must call this. Each reads its share of a folder's files: on as many ranks as wrote them, its own.
    """

    def check_share() -> None:
        if ranks.index == 0:
            StoredCheckpoint(path)
        with _refusing(path):
            if ranks.index == 0:
                damage.check_values(_outline_file(path))
            for shard in sorted(path.glob("rank-*.safetensors")):
                if int(shard.name.split("-")[1]) % ranks.count == ranks.index:
                    damage.check_values(shard, "state_dict/" if weights_only else "")

    def own_fault() -> str | None:
        """Not raised, since a rank that waits long with an error is taken for one that has failed."""
        try:
            check_share()
        except OmniError as error:
            return str(error)
        return None

    if fault := next(filter(None, ranks.gather(own_fault)), None):
        raise OmniError(fault)


class StoredCheckpoint:
    """Opens a checkpoint file or folder without reading its tensors, and refuses one that is not whole.

    Whoever is going to use the tensors calls `verify` first.
    """

    def __init__(self, path: Path) -> None:
        self._pieces: dict[str, list[tuple[range, Path, str]]] = {}
        with _refusing(path):
            file = _outline_file(path)
            damage.check_index(file)
            self.outline: dict[str, Any] = torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            step = self.outline.pop(_SHARDS_STEP, None)
            for shard in sorted(path.glob("rank-*.safetensors")):
                self._index(shard, step)
            map_tensors(self._check_whole, self.outline)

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
        return map_tensors(self.read, self.outline)

    def _index(self, file: Path, step: str | None) -> None:
        with safe_open(file, "pt") as tensors:
            metadata = tensors.metadata() or {}
            require(metadata.get(damage.STEP) == step, f"{file.name} is damaged, or is of another checkpoint")
            for key in tensors.keys():  # noqa: SIM118 (not a dict)
                path, _, start = key.rpartition("@")
                held = range(int(start), int(start) + tensors.get_slice(key).get_shape()[0])
                self._pieces.setdefault(path, []).append((held, file, key))

    def _check_whole(self, path: str, outline: Tensor) -> Tensor:
        if outline.is_meta:
            stored = sum(len(held) for held, _, _ in self._pieces.get(path, ()))
            require(stored == len(outline), f"it has {stored} of the {len(outline)} rows of {path}")
        return outline


def _outline_file(path: Path) -> Path:
    return path / _OUTLINE if path.is_dir() else path


@contextmanager
def _refusing(path: Path) -> Iterator[None]:
    """Take any error of the block for a fault of the checkpoint, since damage can make a reader raise anything."""
    try:
        yield
    except Exception as error:
        cause = "it holds pickled objects" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        example = "" if path.suffix == ".ckpt" else ", such as checkpoints/step-N.ckpt"
        raise OmniError(
            f"{path} is not a usable checkpoint{example} ({cause or type(error).__name__}). Restore it from a copy, "
            "or use another."
        ) from error


def map_tensors(function: Callable[[str, Any], Tensor], value: Any, path: str = "") -> Any:
    """A copy of nested dicts and lists, in which `function` of its path and itself replaces each tensor."""

    def children(items: Any) -> Iterator[tuple[Any, Any]]:
        return ((key, map_tensors(function, item, f"{path}/{key}".lstrip("/"))) for key, item in items)

    if isinstance(value, dict):
        return dict(children(value.items()))
    if isinstance(value, list):
        return [item for _, item in children(enumerate(value))]
    return function(path, value) if isinstance(value, Tensor | Gatherable) else value
