"""The options under `trainer`, with Omni's defaults, and with what they mean in a run of Omni."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Generic, Literal, TypeVar

# Lightning's base classes. The parser fills them in, and imports them only if a value names a class.
Accelerator = TypeVar("Accelerator")
Strategy = TypeVar("Strategy")
Logger = TypeVar("Logger")
Callback = TypeVar("Callback")
Profiler = TypeVar("Profiler")
Plugin = TypeVar("Plugin")

Precision = (
    Literal["auto"]
    | Literal[64, 32, 16]
    | Literal["transformer-engine", "transformer-engine-float16", "16-true", "16-mixed"]
    | Literal["bf16-true", "bf16-mixed", "32-true", "64-true", "64", "32", "16", "bf16"]
)

# Lightning refuses these under manual optimization, without saying what to use instead.
REPLACED = {
    "gradient_clip_val": "model.optimizer.max_grad_norm",
    "accumulate_grad_batches": "model.optimizer.rollouts_per_update",
}


@dataclass(frozen=True, kw_only=True)
class TrainerArguments(Generic[Accelerator, Strategy, Logger, Callback, Profiler, Plugin]):
    """The length of a run, its hardware, loggers and callbacks, as Lightning's Trainer takes them."""

    accelerator: str | Accelerator = "auto"
    """`gpu` or `cpu`. `auto` takes a GPU if there is one."""
    strategy: str | Strategy = "auto"
    """How devices share the work: `ddp`, `fsdp`, or `deepspeed_stage_1` to `_3`. `auto` is `ddp` on several."""
    devices: list[int] | str | int = 1
    """Devices on each node: a count, a list of their numbers, or `auto` for all."""
    num_nodes: int = 1
    """Machines that train."""
    logger: Logger | Iterable[Logger] | bool | None = None
    """Loggers beside `metrics.jsonl` and TensorBoard, such as `WandbLogger`. False turns TensorBoard off."""
    callbacks: list[Callback] | Callback | None = None
    """Callbacks beside Omni's own, such as `EarlyStopping`."""
    fast_dev_run: int | bool = False
    """Lightning's trial run, of one step or this many. The overlay `tiny.yaml` is the usual way to try a recipe."""
    max_epochs: int | None = None
    """Passes over the training rows. With `max_steps` too, the shorter applies. With neither, a run lasts one."""
    min_epochs: int | None = None
    """To Lightning the whole run is one epoch, so 1 keeps every callback from ending it early. Use `min_steps`."""
    max_steps: int = -1
    """Steps to train, each one round of rollouts and its updates. -1 leaves the length to `max_epochs`."""
    min_steps: int | None = None
    """Steps before which no callback can end the run."""
    max_time: str | timedelta | dict[str, int] | None = None
    """End the run after this much training, as `DD:HH:MM:SS`. For a job's time limit, see `checkpoint.must_save_by`."""
    limit_train_batches: int | float | None = None
    """Leave it null, since to Lightning the whole run is one epoch. Use `max_steps`."""
    limit_val_batches: int | float | None = None
    """0 turns validation off. To make it smaller, use `data.max_val_prompts`."""
    limit_test_batches: int | float | None = None
    """Unused: Omni has no test stage."""
    limit_predict_batches: int | float | None = None
    """Unused: Omni has no prediction stage."""
    overfit_batches: int | float = 0.0
    """Leave it 0, since it would repeat no prompt. To overfit, train on a short file."""
    val_check_interval: int | float | str | timedelta | dict[str, int] | None = 10
    """Steps between validations. The last step is validated too."""
    check_val_every_n_epoch: int | None = None
    """Leave it null, since to Lightning the whole run is one epoch. Use `val_check_interval`."""
    num_sanity_val_steps: int | None = -1
    """-1 validates in full before the first step, and 0 does not."""
    log_every_n_steps: int | None = 1
    """Steps between the records of what callbacks log through Lightning."""
    enable_checkpointing: bool | None = None
    """False writes no checkpoints. The options under `checkpoint` say when they are written."""
    enable_progress_bar: bool | None = None
    """False shows no progress."""
    enable_model_summary: bool | None = False
    """Print Lightning's table of the model's parts."""
    accumulate_grad_batches: int = 1
    """Refused: use `model.optimizer.rollouts_per_update`."""
    gradient_clip_val: int | float | None = None
    """Refused: use `model.optimizer.max_grad_norm`."""
    gradient_clip_algorithm: str | None = None
    """Unused: gradients are clipped by their norm."""
    deterministic: bool | Literal["warn"] | None = None
    """Have torch use deterministic kernels, and fail or `warn` where it has none."""
    benchmark: bool | None = None
    """Let cuDNN time its convolution kernels and choose the fastest."""
    inference_mode: bool = False
    """Validate under `torch.inference_mode` in place of `torch.no_grad`."""
    use_distributed_sampler: bool = False
    """Leave it off: Omni divides the prompts among the ranks itself."""
    profiler: Profiler | str | None = None
    """`simple`, `advanced`, `pytorch`, or a profiler's class. The phases of each step are timed without one."""
    detect_anomaly: bool = False
    """Have autograd name the operation that gave a NaN. It is slow."""
    barebones: bool = False
    """Lightning refuses it, because a run always has a logger."""
    plugins: Plugin | list[Plugin] | None = None
    """Lightning's plugins, such as a cluster environment."""
    sync_batchnorm: bool = False
    """Share the statistics of batch norms between the ranks."""
    reload_dataloaders_every_n_epochs: int = 0
    """Unused, since to Lightning the whole run is one epoch."""
    default_root_dir: str | Path | None = None
    """The run folder. A run that is already there is resumed. Unset, it is `runs/RECIPES-HASH`."""
    enable_autolog_hparams: bool = True
    """Unused: `config.yaml` records the options."""
    model_registry: str | None = None
    """Unused: Omni writes its own checkpoints, and uploads none."""
    # Lightning's default is null, for float32. Stored runs say that too, so Omni's needs another word.
    precision: Precision | None = "auto"
    """`bf16-mixed` or `32-true`. `auto` is that of the run being continued; for a new run, it is `bf16-mixed` on a GPU
    that supports it, and otherwise `32-true`."""
