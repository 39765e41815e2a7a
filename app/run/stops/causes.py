"""Short messages for a machine that has run out of room, in place of a traceback. Nothing here imports torch."""

import errno
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from omni.modules.errors import OmniError, first_line

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory")  # as CUDA and torch's host allocator say it
_SMALLER_PASSES = (
    "Set model.policy.activation_checkpointing, or lower model.policy.micro_batch_tokens. If that is not enough, set "
    "model.sharding.offload_by_phase or model.lora.rank, or use more devices with trainer.strategy fsdp. On several "
    "devices, model.sharding.context_parallel_size splits long sequences."
)
_SMALLER_ENGINE = (
    "With vLLM, lower model.vllm.gpu_memory_utilization, or set model.sharding.offload_by_phase. With the torch "
    "engine, lower model.policy.micro_batch_tokens. For large media, lower model.policy.context_length."
)
_SMALLER_SHARE = "Use more devices with trainer.strategy fsdp, or set model.lora.rank or model.sharding.cpu_offload."
# By the hook of Lightning's in which memory has run out: what was going on, and what helps there.
_MEMORY_ADVICE = {
    "training_step": ("in training", _SMALLER_PASSES),
    "configure_model": ("in loading the model", _SMALLER_SHARE),
    "on_train_batch_start": ("in generating", _SMALLER_ENGINE),
    "on_validation_batch_start": ("in generating", _SMALLER_ENGINE),
}


class Foreseen:
    """What the plan said at the start of this process's run, to be repeated if memory does run out."""

    advice: ClassVar[str | None] = None  # None if the run was to fit


def out_of_memory(error: BaseException) -> OmniError | None:
    """The message for an error that says that memory has run out."""
    is_told = isinstance(error, RuntimeError) and any(words in str(error).lower() for words in _OUT_OF_MEMORY)
    if not (is_told or isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"):
        return None
    assert isinstance(error, Exception)
    functions = (frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__))
    known = (_MEMORY_ADVICE[name] for name in functions if name in _MEMORY_ADVICE)
    phase, advice = next(known, ("in this run", _SMALLER_PASSES))
    if Foreseen.advice:
        advice = f"The plan foresaw this. {Foreseen.advice}"
    return OmniError(
        f"Out of memory {phase} ({first_line(error)[:300] or type(error).__name__}).\n  {advice}\n"
        "  `omni plan` with the same options shows what takes the memory."
    )


def out_of_disk(error: BaseException) -> OmniError | None:
    """The message for a full disk that a library has met, such as in its cache."""
    if isinstance(error, OmniError) or not isinstance(error, OSError):
        return None
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return None
    return OmniError(
        f"Cannot write {error.filename or 'a file'} ({error.strerror}). Make room in the run folder, the caches "
        "and the temporary folder, which `omni doctor` lists."
    )


@contextmanager
def explaining_monitors() -> Iterator[None]:
    """Treat an `EarlyStopping` that watches a metric which the run lacks as a user's mistake."""
    try:
        yield
    except RuntimeError as error:
        if str(error).startswith("Early stopping conditioned on metric"):
            raise OmniError(str(error)) from error
        raise
