"""What every way of training a policy needs: loading, optimizer updates, logging and checkpoints."""

import math
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from operator import length_hint
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.utilities.parsing import collect_init_args
from torch import Tensor
from torch.utils.data import DataLoader

from omni.modules.algorithm.metrics import Means, prefixed
from omni.modules.algorithm.schedule import learning_rate
from omni.modules.distributed.context import Team
from omni.modules.distributed.gathering import outer_weights_gathered
from omni.modules.distributed.seeds import derived_seed, training_seed
from omni.modules.distributed.threads import set_up_threads
from omni.modules.encoding.prompts import SKIPPED, too_long_message
from omni.modules.errors import OmniError, require
from omni.modules.families.identity import BASE_MODEL
from omni.modules.families.loading import starting_adapter
from omni.modules.families.loading.peft_folder import unused_settings
from omni.modules.methods import display, generation, optimizers
from omni.modules.methods.checkpoints import (
    ARGUMENTS,
    CHECKPOINT_FORMAT,
    WORKING_DIR,
    as_plain,
    check_checkpoint_format,
    check_settings_classes,
)
from omni.modules.methods.checkpoints import warn_of_failure as warn_of_failure  # programs import it from here
from omni.modules.methods.history import HISTORY, Stage, Validation, validation
from omni.modules.methods.holder import PolicyHolder
from omni.modules.methods.stated import stated_settings, validation_sampling
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.training import OptimizerSettings, ShardingSettings
from omni.modules.sharding.parallel import Parallel, parallel_for, team_for
from omni.modules.training.passes import Losses
from omni.modules.training.skipping import SkippedUpdates, spoiling_the_gradient
from omni.modules.training.startup.choice import drop_faulty_kernels, prepare_recurrent_kernels
from omni.modules.training.startup.fast_paths import log_fast_paths
from omni.modules.training.startup.paths import check_against_own_forward
from omni.modules.training.startup.splitting import check_splittable, compare_split_pass
from omni.modules.types import Metrics
from omni.modules.types.rollouts import Step

_ON_LIGHTNINGS_BAR = ("train/reward", "train/loss", "val/reward", "val/loss")  # if the user has chosen such a bar
_LOWEST_LORA_RATE = 5e-6  # the shipped recipes train whole weights at 3e-7 to 3e-6


@dataclass
class _ValidationTotals:
    """What the batches of one validation add up to, besides the means."""

    prompts: int = 0
    seconds: float = 0.0
    skipped: float = 0.0
    dropped: list[str] = field(default_factory=list)


class PolicyModule(PolicyHolder):
    """The base of GRPO and SFT. It owns the optimizer, since a step may make several updates.

    `global_step` counts steps, however many updates each makes, so all of Lightning runs on one clock.
    """

    val_metrics: tuple[str, ...]  # those by which checkpoints can be ranked

    def __init__(
        self,
        name_or_path: str,
        policy: PolicySettings,
        lora: LoRASettings,
        sharding: ShardingSettings,
        optimizer: OptimizerSettings,
    ) -> None:
        # Those of GRPO or SFT, which call this. Lightning's `save_hyperparameters` would pickle them into checkpoints.
        own, *of_subclasses = collect_init_args(sys._getframe(), [], classes=(PolicyModule,))
        arguments = own | next(iter(of_subclasses), {})
        check_settings_classes(type(self), arguments)
        super().__init__(name_or_path, policy, lora, arguments)
        self._working_dir = str(Path.cwd())
        self.sharding_settings = sharding
        self.optimizer_settings = optimizer
        self._check_only_adapters_train(lora)
        self.automatic_optimization = False
        self.strict_loading = False  # checkpoints hold the trained weights only
        self.latest_metrics: Metrics = {}
        self.stop_requested = False  # a signal handler sets it, which ends a wait for servers
        self.updates_begun = 0  # while this stays the same, so do the weights and the optimizer's state
        self.val_means = Means()
        self._val_totals = _ValidationTotals()
        self._first_validation: Validation | None = None  # of a fit, which has it before its stage begins
        self._skipped = SkippedUpdates(optimizer.max_skipped_steps)
        self.failure: OmniError | None = None  # of a guard, which casts doubt on the weights
        self._updating_step = 0  # the number of the step that has made the latest update
        self._updates_before_step = 0
        self._parallel: Parallel | None = None
        self._team: Team | None = None

    @property
    def parallel(self) -> Parallel:
        """What the trainer's strategy means for loading and for gradients."""
        assert self._parallel is not None, "Lightning calls `setup` first"
        return self._parallel

    @property
    def team_size(self) -> int:
        """The ranks over which this run splits a long sequence."""
        return self.sharding_settings.team_size(self.ranks.count, trains=self.trainer.state.fn == "fit")

    def configure_callbacks(self) -> Sequence[Callback] | Callback:
        display.adopt(self.trainer)
        return []

    def setup(self, stage: str) -> None:
        generation.release(self)
        if stage == "fit":
            _check_data(self.trainer)
        set_up_threads(self.ranks.index, self.ranks.count // self.ranks.nodes)
        # Each rank has planned for its own GPU, and all must move and reduce alike.
        planned = self.ranks.gather(lambda: self.sharding_settings)
        self.sharding_settings = replace(
            self.sharding_settings,
            offload_by_phase=any(settings.offload_by_phase for settings in planned),
            reduce_once=all(settings.reduce_once for settings in planned),
        )
        self._skipped = SkippedUpdates(self.optimizer_settings.max_skipped_steps)
        self.failure = None
        self._updating_step = 0
        self._first_validation = None
        self._parallel = parallel_for(self.trainer, self.sharding_settings)
        check_splittable(self.family, self.team_size, self.ranks.count)
        self._team = team_for(self.trainer.strategy, self.team_size)
        optimizers.check_servable(self.optimizer_settings, self.trainer)
        # The towers are meant to stay in evaluation mode, the data does resume, and metrics are those of all ranks.
        warnings.filterwarnings("ignore", message=r"Found \d+ module\(s\) in eval mode")
        warnings.filterwarnings("ignore", message="You're resuming from a checkpoint that ended before the epoch")
        warnings.filterwarnings("ignore", message=r"It is recommended to use `self.log\(.*sync_dist=True")
        if stage == "fit":
            self._check_lora()
        require(
            not self.policies or self.policy.lockstep.is_sharded or not self.parallel.shards_weights,
            "This module already holds its model whole, and sharding begins as a model is read. Make a new module, "
            "and give the checkpoint to the Trainer as `ckpt_path`.",
        )
        device = self.trainer.strategy.root_device
        prepare_recurrent_kernels(self.family, device, self.parallel.compute_dtype, self.warn, self._team)

    def configure_model(self) -> None:
        if not self.policies:
            self._modules["policy"] = self.parallel.load_policy(self.family, frozen=bool(self.lora_settings.rank))
            if self.lora_settings.rank:
                self.policy.add_adapters(self.lora_settings)
        self.policy.compute_in(self.parallel.compute_dtype)
        for policy in self.policies:
            policy.team = self._team

    def on_fit_start(self) -> None:
        if self.trainer.state.fn == "fit":
            _ = self.base_model  # identified now, before its files can change
        drop_faulty_kernels(self.policies, self.trainer.state.fn == "fit", self.ranks, self.warn)
        with outer_weights_gathered(self.policy):
            check_against_own_forward(self.policy, self.policies[1:])
        compare_split_pass(self.policy, self.ranks, trains=self.trainer.state.fn == "fit")
        if self.trainer.is_global_zero and self.trainer.state.fn == "fit":
            log_fast_paths(self.policy)

    def on_validation_start(self) -> None:
        if self.trainer.state.fn == "validate":
            self.on_fit_start()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return optimizers.build(self.optimizer_settings, self._trained())

    def on_train_start(self) -> None:
        self._history.begin_fit(self._stage(), is_resumed=self.global_step > 0)
        self._history.precision = self.trainer.precision
        if self._first_validation:
            self._history.stages[-1].add_validation(self._first_validation)
        if data := self._data_module():
            self._data_state = data.state_dict()
        self._stop_after(self.global_step)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        self._raise_failure()
        self._stop_after(self.global_step)

    @contextmanager
    def failing_after_step(self) -> Iterator[None]:
        """Hold back a guard's `OmniError` until the step is whole, so that it is logged and can be saved."""
        try:
            yield
        except OmniError as error:
            self.failure = self.failure or error

    def update(self, losses: Iterable[Tensor], ends_step: bool) -> Metrics:
        """One optimizer update on the sum of all ranks' `losses`, which are computed one at a time.

        It is skipped if the gradient is not finite.
        """
        number = self.global_step + 1
        if number != self._updating_step:
            self._raise_failure()  # in case a subclass has its own `on_train_batch_end`
            self._updating_step = number
            self._updates_before_step = self.updates_begun
        values: list[Tensor] = []

        def recorded() -> Iterator[Tensor]:
            for loss in losses:
                values.append(loss.detach())
                yield spoiling_the_gradient(loss)

        # The policy applies autocast to its forward passes itself; backward passes must run without.
        with (
            torch.autocast(self.policy.device.type, enabled=False),
            self.policy.attention_kernels(),
            self.policy.dropping_out(self._dropout_seed()),
        ):
            self.parallel.accumulate_gradients(self, Losses(length_hint(losses), recorded()))
        settings = self.optimizer_settings
        loss = sum(self.ranks.gather(lambda: float(sum(values))))
        rate = learning_rate(settings, self.global_step, int(self.trainer.num_training_batches))
        step = partial(self._step_optimizer, rate, ends_step)
        self.updates_begun += 1
        norm = self.parallel.apply_gradients(list(self._trained().values()), settings.max_grad_norm, step)
        if not math.isfinite(norm):
            self.updates_begun -= 1
            self._skip(number, f"a loss of {loss:g} and a gradient norm of {norm:g}")
            if ends_step and self.global_step < number:  # DeepSpeed has counted it already
                step()  # which, without gradients, only counts the step
        self._history.steps += ends_step
        return {"loss": loss, "grad_norm": norm, "learning_rate": rate}

    def report(self, metrics: Metrics) -> None:
        """Log at the number of finished steps. `self.log` alone would number by batch and skip the first validation."""
        self.latest_metrics = metrics
        is_fitting = self.trainer.state.fn == "fit"
        for name, value in metrics.items():
            on_bar = name in _ON_LIGHTNINGS_BAR
            self.log(name, value, on_bar, logger=False if is_fitting else None, batch_size=1, rank_zero_only=True)
        if is_fitting:
            for logger in self.trainer.loggers:
                logger.log_metrics(metrics, step=self.global_step)

    def on_validation_epoch_start(self) -> None:
        self.val_means = Means()
        self._val_totals = _ValidationTotals()

    def on_validation_batch_end(self, outputs: Any, batch: Step, batch_idx: int, dataloader_idx: int = 0) -> None:
        self._val_totals.prompts += len(batch.taken) - len(batch.dropped) - int(batch.metrics.get(SKIPPED, 0.0))
        self._val_totals.dropped += batch.dropped
        self._val_totals.skipped += batch.metrics.get(SKIPPED, 0.0)
        self._val_totals.seconds += batch.elapsed()

    def on_validation_epoch_end(self) -> None:
        metrics = self.val_means.compute()
        if not metrics:
            raise OmniError(
                f"data.val: {too_long_message(self._val_totals.dropped, self.policy_settings.context_length)}"
            )
        # The sanity check serves as the validation before training, but only if it saw every prompt.
        if not self.trainer.sanity_checking or self.trainer.num_sanity_val_batches == self.trainer.num_val_batches:
            metrics |= {"dropped_prompts": float(len(self._val_totals.dropped)), SKIPPED: self._val_totals.skipped}
            self._note_validation(metrics)
            self.report(prefixed("val", metrics) | {"time/validation": self._val_totals.seconds})

    def report_step(self, step: Step, metrics: Metrics) -> None:
        """Log a training step's metrics under `train/`, and its phases under `time/`."""
        metrics = metrics | step.metrics | {"dropped_prompts": float(len(step.dropped))}
        metrics["skipped_updates"] = float(self._skipped.by_step[self.global_step])
        self.report(prefixed("train", metrics) | prefixed("time", {"step": step.elapsed(), **step.seconds}))

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["format_version"] = CHECKPOINT_FORMAT
        checkpoint[BASE_MODEL] = dict(self.base_model)
        checkpoint[ARGUMENTS] = self._plain_arguments()
        checkpoint[WORKING_DIR] = self._working_dir
        checkpoint[HISTORY] = as_plain(self._history)
        checkpoint |= optimizers.note(self.optimizer_settings)
        checkpoint["skipped_steps"] = self._skipped.latest(self.global_step)
        if self.failure is not None:
            checkpoint["failure"] = str(self.failure)
        checkpoint["state_dict"] = {name: checkpoint["state_dict"][name] for name in self._trained()}
        if self.lora_settings.rank:
            checkpoint["lora_alpha"] = self.lora_settings.alpha
        # The whole run is one Lightning epoch. Marked as over, it could not be continued for more steps.
        progress = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
        progress["is_last_batch"] = False
        # A step that has only been announced would be counted twice, which shifts every later validation.
        for counts in (progress["total"], progress["current"]):
            counts["ready"] = counts["started"] = counts["completed"] = counts["processed"]

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        check_checkpoint_format(checkpoint)
        self._take_over(checkpoint)
        self._skipped.by_step.update(checkpoint.get("skipped_steps", []))
        require(
            "optimizer_states" in checkpoint or self.trainer.state.fn != "fit",
            "The checkpoint holds weights only, so training cannot resume from it. To start a new run from those "
            "weights, `omni export --float32` them and give that folder as model.name_or_path.",
        )
        if self.trainer.state.fn == "fit":
            optimizers.check_same(checkpoint, self.optimizer_settings)

    def _data_module(self) -> Any:
        """The Trainer's `PromptDataModule`, if it has one."""
        data = getattr(self.trainer, "datamodule", None)
        return data if hasattr(data, "val_rows") else None

    def _stage(self) -> Stage:
        """How the fit that begins now trains."""
        method = "grpo" if getattr(self, "uses_rewards", True) else "sft"
        # A user may have replaced a group since the module was made.
        groups = {name: getattr(self, f"{name}_settings", value) for name, value in self._arguments.items()}
        stage = Stage(self._history.steps, method, stated_settings(method, as_plain(groups)))
        if type(self).configure_optimizers is not PolicyModule.configure_optimizers:
            stage.settings["optimizer"] = type(self.trainer.optimizers[0]).__name__
        if rollout := getattr(self, "rollout_settings", None):
            stage.sampling = validation_sampling(rollout)
        data = getattr(self.trainer, "datamodule", None)
        stage.framing = generation.Framing.of_data(data).in_use()
        framings = {name: framing.in_use() for name, framing in generation.Framing.by_dataset(data).items()}
        stage.other_framings = {name: framing for name, framing in framings.items() if framing != stage.framing}
        if self._data_module():
            stage.note_data(data)
        return stage

    def _note_validation(self, metrics: Metrics) -> None:
        """Only a fit's own, since another may have any rewards and sampling."""
        if self.trainer.state.fn != "fit":
            return
        data = self._data_module()
        names = [source.name for source in data.val_rows.sources] if data else []
        figures = validation(self._history.steps, metrics, prompts=self._val_totals.prompts, data=names)
        figures["is_held_out"] = bool(data and not data.val)
        if self.trainer.sanity_checking:
            self._first_validation = figures
        elif self._history.stages:
            self._history.stages[-1].add_validation(figures)

    def _check_only_adapters_train(self, lora: LoRASettings) -> None:
        require(
            not lora.rank or not (self.policy_settings.train_vision or self.policy_settings.train_audio),
            "With model.lora, or an adapter as the model, only the adapters are trained. Set model.policy.train_vision "
            "and train_audio to false.",
        )

    def _check_lora(self) -> None:
        """Before a fit, once it is known whether the model is an adapter."""
        lora = self.lora_settings
        self._check_only_adapters_train(lora)
        require(lora.rank or not lora.dropout, "model.lora.dropout needs adapters. Set model.lora.rank, or remove it.")
        adapter = starting_adapter(self.family)
        for remark in unused_settings(adapter, self._given_lora) if adapter else ():
            self.warn(remark)
        if lora.rank and 0 < (rate := self.optimizer_settings.learning_rate) < _LOWEST_LORA_RATE:
            self.warn(
                f"model.optimizer.learning_rate is {rate:g}, a rate for whole weights, at which LoRA adapters hardly "
                "move. They need about ten times as much: try 1e-5."
            )

    def _dropout_seed(self) -> int:
        """Another for each update and rank, and the same in a resumed run."""
        update = self.updates_begun - self._updates_before_step
        return derived_seed(training_seed(self.global_step), update, self.ranks.index)

    def _skip(self, step: int, figures: str) -> None:
        """Drop an update's gradient. If that is once too often, stop where there is a whole step to save."""
        self.zero_grad()
        self._skipped.by_step[step] += 1
        with self.failing_after_step():
            self._skipped.check(step, int(self.trainer.num_training_batches), figures)
        if self.updates_begun == self._updates_before_step:  # the step before is still whole
            self._raise_failure()
        self.warn(f"Step {step} gave {figures}. That update is skipped.")

    def _raise_failure(self) -> None:
        if self.failure is not None:
            raise self.failure

    def _step_optimizer(self, rate: float, ends_step: bool) -> None:
        optimizer = self.optimizers()
        assert isinstance(optimizer, LightningOptimizer)
        optimizers.apply_settings(optimizer.optimizer, self.optimizer_settings, rate)
        if ends_step:
            optimizer.step()
        else:  # past the wrapper, which is what advances `global_step`
            self.trainer.strategy.optimizer_step(optimizer.optimizer, lambda: None)
        optimizer.zero_grad()

    def _stop_after(self, finished_steps: int) -> None:
        """The loader holds the whole run, every epoch of it. Asking to stop also makes Lightning validate."""
        if finished_steps >= self.trainer.num_training_batches:
            self.trainer.should_stop = True


def _check_data(trainer: Trainer) -> None:
    """Lightning takes any iterable for a loader, but a method trains on `Step`s."""
    given = trainer.fit_loop._data_source.instance
    rows = given.dataset if isinstance(given, DataLoader) else given
    is_rows = hasattr(rows, "column_names") or (isinstance(rows, list) and rows and isinstance(rows[0], Mapping))
    require(not is_rows, "The Trainer was given the rows themselves. Give it `PromptDataModule(rows, rewards=[...])`.")
