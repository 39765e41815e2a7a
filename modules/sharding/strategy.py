"""The Lightning strategy behind `--trainer.strategy fsdp`."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.strategies import ModelParallelStrategy, Strategy
from torch import Tensor
from torch.distributed.tensor import DTensor

from omni.modules.common.tensor_files import write_torch_file
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import CannotWrite, WriteFailed
from omni.modules.sharding.store import StoredCheckpoint, own_rows, verify, write_shards

# Ranks wait for each other through the longest generation, and through the saving of several hundred GB.
COLLECTIVE_TIMEOUT = timedelta(hours=2)

STORED = "stored_checkpoint"  # the key under which a loaded outline holds the `StoredCheckpoint` with its tensors


class RowCheckpoints(Strategy):
    """The checkpoints of a sharding strategy: each rank writes its rows of every tensor, and reads what it needs."""

    def start_ranks(self) -> Ranks:
        """Start the ranks and connect them before `Trainer.fit` would, so that they can verify checkpoints together."""
        if self.launcher is None:  # the cluster has started them
            self._connect_ranks()
        else:
            self.launcher.launch(self._connect_ranks)
        return _connected_ranks()

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        folder = Path(self.broadcast(str(filepath)))
        ranks = _connected_ranks()

        def write() -> None:
            try:
                write_shards(checkpoint, folder, ranks)
            except CannotWrite as error:
                raise WriteFailed(f"rank {ranks.index}: {error.strerror}") from error

        ranks.gather(write)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        assert self.lightning_module is not None
        path = Path(self.broadcast(str(checkpoint_path)))
        verify(path, _connected_ranks(), weights_only=self.lightning_module.trainer.state.fn != "fit")
        stored = StoredCheckpoint(path)
        return stored.outline | {STORED: stored}

    def _connect_ranks(self) -> None:
        self.setup_environment()


class FSDP2Strategy(RowCheckpoints, ModelParallelStrategy):
    """FSDP2 over all ranks. The module shards itself; this adds checkpoints that load on any number of ranks.

    Lightning's own would be `torch.distributed.checkpoint` folders, whose index is a pickle.
    """

    def __init__(self, timeout: timedelta = COLLECTIVE_TIMEOUT) -> None:
        super().__init__(tensor_parallel_size=1, timeout=timeout)
        self.timeout = timeout

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()

    def _connect_ranks(self) -> None:
        self._setup_distributed()  # the rest of its environment needs the module

    def model_to_device(self) -> None:
        """Everything was loaded where it belongs, which for offloaded shards is host memory."""

    @property
    def lightning_restore_optimizer(self) -> bool:
        return True

    def lightning_module_state_dict(self) -> dict[str, Any]:
        assert self.lightning_module is not None
        return dict(self.lightning_module.named_parameters())

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        return optimizer.state_dict()

    @torch.no_grad()
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        assert self.lightning_module is not None
        for name in checkpoint["state_dict"]:
            _fill(self.lightning_module.get_parameter(name), partial(checkpoint[STORED].weight, name))

    @torch.no_grad()
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        (optimizer,) = self.optimizers
        (stored,) = checkpoint["optimizer_states"]
        parameters = optimizer.param_groups[0]["params"]

        def restored(index: int, name: str, outline: Any) -> Any:
            if not isinstance(outline, Tensor):  # some optimizers count their steps in a plain number
                return outline
            if outline.ndim == 0:
                return outline.clone()
            return _fill(torch.empty_like(parameters[index]), partial(checkpoint[STORED].moment, index, name))

        state = {
            index: {name: restored(index, name, outline) for name, outline in entries.items()}
            for index, entries in stored["state"].items()
        }
        optimizer.load_state_dict({"state": state, "param_groups": stored["param_groups"]})


def _connected_ranks() -> Ranks:
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())


def _fill(tensor: Tensor, read: Callable[[range | None], Tensor]) -> Tensor:
    if isinstance(tensor, DTensor):
        tensor.to_local().copy_(read(own_rows(tensor)))
    else:  # an adapter
        tensor.copy_(read(None))
    return tensor


class PlainCheckpointIO(TorchCheckpointIO):
    """Writes one file, for strategies that do not shard. It also reads sharded checkpoints."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        # Lightning would build the file in memory, and then once more in the system's temporary folder.
        try:
            write_torch_file(checkpoint, Path(path))
        except CannotWrite as error:
            raise WriteFailed(error.strerror) from error

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        verify(Path(path))
        return StoredCheckpoint(Path(path)).whole()
