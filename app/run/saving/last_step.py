"""What a checkpoint of the last whole step would hold, kept ready for a failure."""

# mypy: disable-error-code="override"
# The hooks name the types that Omni passes, which are narrower than Lightning's.

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from omni.app.run.saving.owed_validation import OWES_VALIDATION, is_validation_due
from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import require
from omni.modules.methods.base import PolicyModule
from omni.modules.sharding.store import map_tensors, write_shards
from omni.modules.sharding.strategy import RowCheckpoints
from omni.modules.types.rollouts import Step


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint that refers to the run's own tensors. So it takes no memory, and holds until the next update."""

    module: PolicyModule
    step: int
    content: dict[str, Any]
    updates_begun: int

    def check(self) -> None:
        require(self.module.updates_begun == self.updates_begun, "the next step had begun to change the weights")

    def write(self, path: Path, ranks: Ranks) -> None:
        """Write this rank's part. Only under DeepSpeed does that take a collective."""
        strategy = self.module.trainer.strategy
        device = strategy.root_device
        if device.type == "cuda":
            torch.cuda.set_device(device)  # this may be another thread
        # The usual stream may be held up for ever, behind a collective with a rank that has failed.
        with torch.cuda.stream(torch.cuda.Stream() if device.type == "cuda" else None), torch.no_grad():
            if isinstance(strategy, RowCheckpoints):
                write_shards(self.content, path, ranks)
            elif ranks.index == 0:
                strategy.checkpoint_io.save_checkpoint(map_tensors(lambda _, t: t.detach(), self.content), path)
        self.check()


class LastWholeStep(Callback):
    """Takes a `Snapshot` between two steps. A failure then needs nothing of the step that it has cut short.

    It comes before the user's callbacks, which may fail too.
    """

    def __init__(self, weights_only: bool) -> None:
        self.snapshot: Snapshot | None = None  # None while there is no step to lose
        self._weights_only = weights_only

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: PolicyModule, outputs: Any, batch: Step, batch_idx: int
    ) -> None:
        self._take(pl_module, {OWES_VALIDATION: is_validation_due(trainer)})

    def on_train_batch_start(self, trainer: Trainer, pl_module: PolicyModule, batch: Step, batch_idx: int) -> None:
        if self.snapshot is not None:  # again, with what the validation and the callbacks have added
            self._take(pl_module, {})

    def _take(self, module: PolicyModule, notes: dict[str, Any]) -> None:
        content = module.trainer._checkpoint_connector.dump_checkpoint(self._weights_only) | notes
        # A view of a weight would keep its memory on the GPU when the weight is parked.
        for name, weight in module.named_parameters():
            if type(view := content["state_dict"].get(name)) is Tensor and view.is_set_to(weight):
                content["state_dict"][name] = weight
        if module.trainer.strategy.root_device.type == "cuda":
            torch.cuda.synchronize()  # so that another stream finds the last update finished
        self.snapshot = Snapshot(module, module.global_step, content, module.updates_begun)
