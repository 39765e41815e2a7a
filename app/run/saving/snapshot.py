"""What a checkpoint of the last whole step would hold. With it, a failure needs nothing of the step it cuts short."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback
from torch import Tensor, nn

from omni.app.run.saving.owed_validation import OWES_VALIDATION, is_validation_due
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import require
from omni.modules.methods.base import PolicyModule
from omni.modules.sharding.store import map_tensors, write_shards
from omni.modules.sharding.strategy import RowCheckpoints


class Snapshot:
    """A checkpoint that refers to the run's own tensors. So it takes no memory, and holds until the next update.

    All ranks take it together, at the end of a step.
    """

    def __init__(self, module: PolicyModule, weights_only: bool) -> None:
        trainer: Any = module.trainer
        self.module = module
        self.step = module.global_step
        self._updates_begun = module.updates_begun
        callbacks: list[Callback] = trainer.callbacks
        self._others = [] if weights_only else [each for each in callbacks if not _is_omnis(each)]
        # Their `on_save_checkpoint` may upload or export something, so it is left for a checkpoint that is written.
        trainer.callbacks = list(filter(_is_omnis, callbacks))
        try:
            self._content = trainer._checkpoint_connector.dump_checkpoint(weights_only)
        finally:
            trainer.callbacks = callbacks
        self._content[OWES_VALIDATION] = is_validation_due(trainer)
        self.note_callbacks()
        # A view of a weight would keep its memory on the GPU when the weight is parked.
        for name, weight in module.named_parameters():
            if isinstance(self._content["state_dict"].get(name), Tensor):
                self._content["state_dict"][name] = weight
        if trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()  # so that another stream finds the last update finished

    def note_callbacks(self) -> None:
        """Note the state of the user's callbacks anew. Its lists and dicts are copied, and its tensors are not."""
        for callback in self._others:
            if state := callback.state_dict():
                self._content["callbacks"][callback.state_key] = map_tensors(lambda _, tensor: tensor, state)

    def note_validation(self) -> None:
        self._content[OWES_VALIDATION] = False

    def check(self) -> None:
        require(self.module.updates_begun == self._updates_begun, "the next step had begun to change the weights")

    def write(self, path: Path, ranks: Ranks) -> None:
        """Write this rank's part. Only under DeepSpeed does that take a collective."""
        trainer = self.module.trainer
        for callback in self._others:
            callback.on_save_checkpoint(trainer, self.module, self._content)
        with _own_stream(trainer.strategy.root_device), torch.no_grad():
            content = map_tensors(lambda _, tensor: _by_itself(tensor), self._content)
            if isinstance(trainer.strategy, RowCheckpoints):
                write_shards(content, path, ranks)
            elif ranks.index == 0:
                trainer.strategy.checkpoint_io.save_checkpoint(content, path)
        self.check()


def _is_omnis(callback: Callback) -> bool:
    return type(callback).__module__.startswith("omni.")


def _by_itself(tensor: Any) -> Any:
    """The same memory as a plain tensor. A parked one is part of a slab, all of which `torch.save` would write."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return tensor
    return torch.from_dlpack(tensor.detach()) if tensor.is_cpu and tensor.numel() else tensor.detach()


@contextmanager
def _own_stream(device: torch.device) -> Iterator[None]:
    """A GPU's usual stream may be held up for ever, behind a collective with a rank that has failed."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), torch.cuda.stream(torch.cuda.Stream()):
        yield
