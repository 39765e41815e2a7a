"""A failure may save a step before its validation. The run then validates first when it is resumed."""

from lightning.pytorch import Trainer

from omni.app.run.folder import RunFolder
from omni.modules.sharding.store import StoredCheckpoint

OWES_VALIDATION = "owes_validation"  # a checkpoint's key


class ResumingTrainer(Trainer):
    """Lightning's Trainer, which by itself never validates between loading a checkpoint and the next step."""

    owes_validation = False

    def _run_sanity_check(self) -> None:
        if not self.owes_validation:
            super()._run_sanity_check()
            return
        validation = self.fit_loop.epoch_loop.val_loop
        validation.restarting = False
        self.validating = True
        validation.run()
        self.training = True


def is_validation_due(trainer: Trainer) -> bool:
    """At the end of a step: whether a validation follows."""
    loop = trainer.fit_loop
    assert loop._data_fetcher is not None
    is_last = trainer.global_step >= trainer.num_training_batches
    has_rows = trainer.enable_validation and sum(trainer.num_val_batches) > 0
    return has_rows and (is_last or loop.epoch_loop._should_check_val_fx(loop._data_fetcher))


def owes_validation(folder: RunFolder, step: int) -> bool:
    """Whether the checkpoint of this step was saved ahead of a validation that the metrics still lack."""
    if not StoredCheckpoint(folder.checkpoints()[step]).outline.get(OWES_VALIDATION):
        return False
    return step not in folder.read_series()[0].get("time/validation", {})
