"""Why a callback has ended a run before its last step. Lightning keeps only the fact that one has."""

from collections.abc import Sequence

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer


def early_stop(trainer: Trainer, own_callbacks: Sequence[Callback]) -> str | None:
    """After `trainer.fit`: a line on where and why it stopped. None if it reached its last step.

    Any of the user's `own_callbacks` can give its reason as `stopping_reason_message`, as `EarlyStopping` does.
    """
    if not trainer.should_stop or trainer.global_step >= trainer.num_training_batches:
        return None
    reason = _reason(trainer, own_callbacks)
    return f"Stopped early at step {trainer.global_step} of {trainer.num_training_batches}. {reason}"


def _reason(trainer: Trainer, own_callbacks: Sequence[Callback]) -> str:
    for timer in (callback for callback in trainer.callbacks if isinstance(callback, Timer)):  # type: ignore[attr-defined]
        if (left := timer.time_remaining()) is not None and left <= 0:
            limit = "the `duration` of Timer" if timer in own_callbacks else "trainer.max_time"
            return f"It has trained for {timer.time_elapsed():.0f} s, which uses up {limit}."
    for callback in own_callbacks:
        if message := getattr(callback, "stopping_reason_message", None):
            return f"{type(callback).__name__}: {str(message).removesuffix(' Signaling Trainer to stop.').rstrip('.')}."
    silent = (callback for callback in own_callbacks if type(callback) not in (EarlyStopping, Timer))
    names = " or ".join(dict.fromkeys(type(callback).__name__ for callback in silent))
    return f"{f'The callback {names}' if names else 'A callback'} has set `trainer.should_stop`."
