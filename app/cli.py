"""LightningCLI for Omni: recipes by name, a run folder, and errors without tracebacks."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Literal

import jsonargparse
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger

from omni.app.memory.start import plan_start
from omni.app.options import precision
from omni.app.options.default_folder import DefaultFolder
from omni.app.options.hardware import Hardware
from omni.app.options.parser import Parser
from omni.app.options.recipes import resolve_recipes
from omni.app.options.strategies import as_list, check_strategy, strategy_arguments
from omni.app.run import folder as run_folder
from omni.app.run import formats
from omni.app.run.acceptance import Threshold
from omni.app.run.checkpoints import Checkpoints, CheckpointSettings, latest_whole_checkpoint, saved_checkpoints
from omni.app.run.failures import AnnounceFailures
from omni.app.run.metrics_log import MetricsLog
from omni.app.run.progress import Progress, before_and_after
from omni.app.run.records import read_config
from omni.app.run.rollout_log import LogSettings, RolloutLog
from omni.app.run.stopping import Stopped
from omni.datamodules import PromptDataModule
from omni.modules import GRPO, AdvantageSettings, LossSettings, ShapingSettings
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import OmniError, require
from omni.modules.methods.base import PolicyModule
from omni.modules.methods.sft import SFT
from omni.modules.sharding.store import StoredCheckpoint

log = logging.getLogger(__name__)

TRAINER_DEFAULTS = {
    "devices": 1,
    "val_check_interval": 10,
    "check_val_every_n_epoch": None,
    "num_sanity_val_steps": -1,  # a whole validation before the first step
    "log_every_n_steps": 1,
    "inference_mode": False,
    "use_distributed_sampler": False,
    "enable_model_summary": False,
}
# Lightning refuses these under manual optimization, without saying what to use instead.
_REPLACED_TRAINER_KEYS = {
    "gradient_clip_val": (None, "model.optimizer.max_grad_norm"),
    "accumulate_grad_batches": (1, "model.optimizer.rollouts_per_update"),
}


class OmniCLI(LightningCLI):
    def __init__(self, arguments: Sequence[str], run: bool = True) -> None:
        """With `run` false, `arguments` has no command, and the classes are built but not started."""
        try:
            self._arguments, self._recipes = resolve_recipes(arguments)
        except FileNotFoundError as error:
            raise OmniError(str(error)) from error
        self._relatives: list[Path] = []  # default folders of the same recipes
        jsonargparse.set_parsing_settings(docstring_parse_attribute_docstrings=True)
        super().__init__(
            GRPO,
            PromptDataModule,
            save_config_callback=None,
            trainer_defaults=TRAINER_DEFAULTS,
            seed_everything_default=42,
            parser_class=Parser,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            run=run,
        )

    def subcommands(self) -> dict[str, set[str]]:  # type: ignore[override]
        """Only the one that was asked for, since each takes a while to build."""
        known = LightningCLI.subcommands().items()
        return {name: skipped | {"weights_only"} for name, skipped in known if name in self._arguments[:1]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--method",
            type=Literal["grpo", "sft"],
            default="grpo",
            help="Reinforcement learning with any objective of the GRPO family, or supervised fine-tuning.",
        )
        parser.add_class_arguments(CheckpointSettings, "checkpoint")
        parser.add_class_arguments(LogSettings, "log")
        parser.add_class_arguments(Hardware, "hardware")
        parser.add_argument(
            "--acceptance", type=list[Threshold], default=[], help="What `omni accept` demands of the run's metrics."
        )
        parser.add_argument(
            "--format_version", type=int, default=formats.CONFIG.version, help="Version of the configuration format."
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        self.config = parser.parse_args(self._arguments)

    def _parse_ckpt_path(self) -> None:
        """Lightning would read the whole checkpoint for hyperparameters, and ours store none."""

    @property
    def options(self) -> Any:
        return self.config[self.subcommand] if self.subcommand else self.config

    def before_instantiate_classes(self) -> None:
        options = self.options
        trainer = options.trainer
        if fault := formats.CONFIG.fault(options.format_version):
            raise OmniError(f"The configuration {fault}")
        options.format_version = formats.CONFIG.version  # in which it will be stored
        self.check_hardware()
        if self.subcommand == "validate":
            self._leave_servers_alone()
        if str(trainer.devices).isdigit():  # a flag's value arrives as text
            trainer.devices = int(trainer.devices)
        check_strategy(str(trainer.strategy))
        for key, (default, replacement) in _REPLACED_TRAINER_KEYS.items():
            require(trainer[key] == default, f"trainer.{key} has no effect here. Set {replacement} instead.")
        if checkpoint := options.get("ckpt_path"):
            require(Path(checkpoint).exists(), f"--ckpt_path {checkpoint} does not exist.")
            StoredCheckpoint(Path(checkpoint))
        if trainer.default_root_dir is None:
            trainer.default_root_dir = str(self._choose_folder())
        self.folder = Path(trainer.default_root_dir).expanduser()
        self.metrics = MetricsLog(self.folder)
        self.given_precision = trainer.precision
        if trainer.precision == precision.AUTO:
            trainer.precision = self._continued_precision() or self._default_precision()

    def _choose_folder(self) -> Path:
        parser = self._parser(self.subcommand)

        def settings(options: Any) -> run_folder.Settings:
            return run_folder.flatten(self._dump(options, skip_validation=True))  # the defaults name no model

        chooser = DefaultFolder(
            self._arguments, self._recipes, settings(parser.get_defaults()), lambda p: settings(parser.parse_path(p))
        )
        self._relatives = chooser.relatives()
        return chooser.choose(settings(self.options), self._default_precision)

    def _default_precision(self) -> str:
        return precision.default_precision(self.options.trainer.accelerator, self.options.hardware.gpus > 0)

    def _continued_precision(self) -> str | None:
        """That of the run whose checkpoint will be loaded, if there is one."""
        if checkpoint := self.options.get("ckpt_path"):
            folder = Path(checkpoint).absolute().parent
            return precision.stored_precision(folder.parent) if folder.name == "checkpoints" else None
        return precision.stored_precision(self.folder) if saved_checkpoints(self.folder) else None

    def _leave_servers_alone(self) -> None:
        """A run that goes on needs its own weights on its servers."""
        model = self.options.model
        if model.engine == "server":
            log.info("Generating with model.engine auto, since a run may be using the servers.")
            model.engine = "auto"
        model.rollout.max_age, model.server.in_flight_updates = 0, False

    def check_hardware(self) -> None:
        Hardware(**self.options.hardware).check(self.options.trainer.num_nodes)
        require(
            self.options.trainer.accelerator != "gpu" or torch.cuda.is_available() or torch.mps.is_available(),
            "trainer.accelerator is gpu, but torch finds none. `omni doctor` tells why. To train on the CPU, add "
            "--trainer.accelerator cpu.",
        )

    def instantiate_trainer(self, **kwargs: Any) -> Trainer:
        self.model = _for_method(self.options.method, self._get(self.config_init, "model"))
        built = self._get(self.config_init, "trainer")
        callbacks = [AnnounceFailures(), *as_list(built["callbacks"])]
        if built["enable_progress_bar"] is not False and not any(isinstance(c, ProgressBar) for c in callbacks):
            callbacks.append(Progress())
        loggers = as_list(built["logger"])
        if self.subcommand != "validate":  # which only prints
            callbacks += self._run_callbacks(saves=built["enable_checkpointing"] is not False)
            if built["logger"] is not False:
                loggers.append(TensorBoardLogger(self.folder, name="tensorboard", version="", default_hp_metric=False))
            loggers.insert(0, self.metrics)
        overrides: dict[str, Any] = {"callbacks": callbacks, "logger": loggers or False, "enable_checkpointing": False}
        overrides |= strategy_arguments(built)
        if built["max_epochs"] is None and built["max_steps"] < 0:
            overrides["max_epochs"] = 1
        try:
            return super().instantiate_trainer(**overrides, **kwargs)
        except ValueError as error:
            raise OmniError(f"trainer: {error}") from error

    def fit(self, ckpt_path: str | None = None, **kwargs: Any) -> None:
        self.plan_memory(trains=True)
        is_first_rank = self.trainer.is_global_zero
        with run_folder.claim(self.folder) if is_first_rank else nullcontext():
            step = latest_whole_checkpoint(self.folder, warn=is_first_rank)
            saved = saved_checkpoints(self.folder)
            require(
                step is not None or not saved,
                f"None of the checkpoints in {self.folder} can be read, and starting over would overwrite them. "
                "Mend or remove them, or set another trainer.default_root_dir.",
            )
            latest = None if step is None else saved[step]
            require(
                ckpt_path is None or latest is None or Path(ckpt_path).resolve() == latest.resolve(),
                f"{self.folder} has checkpoints of its own. Drop --ckpt_path to continue from the latest, or set "
                "another trainer.default_root_dir to branch.",
            )
            if is_first_rank:
                self._prepare_folder(step)
            try:
                self._fit(**kwargs, ckpt_path=latest or ckpt_path)
            except Stopped as stop:
                if not is_first_rank:  # Lightning would kill the first rank on seeing another one fail
                    return
                print(f"{stop}. The same command resumes the run in {self.folder}", flush=True)
                raise
        if is_first_rank:
            print(f"Finished at step {self.trainer.global_step}. The run is in {self.folder}")
            if summary := before_and_after(self.metrics.read()):
                print(summary)

    def validate(self, ckpt_path: str | None = None, **kwargs: Any) -> None:
        if self.trainer.is_global_zero:
            log.info(
                "Validating %s.",
                ckpt_path or f"{self.options.model.name_or_path} as it is; --ckpt_path picks a checkpoint",
            )
        self.plan_memory(trains=False)
        self.trainer.validate(**kwargs, ckpt_path=ckpt_path, weights_only=True)

    def plan_memory(self, trains: bool) -> None:
        plan_start(self.options, self.model, self.datamodule, self.trainer, trains)

    def _fit(self, **kwargs: Any) -> None:
        try:
            self.trainer.fit(**kwargs, weights_only=True)
        except ServerLost as error:
            if isinstance(error.__cause__, Stopped):
                raise error.__cause__ from None
            remedy = f"Start the servers with `omni serve`; the same command then continues the run in {self.folder}"
            raise OmniError(f"{error}. {remedy}") from error

    def _prepare_folder(self, resumed_step: int | None) -> None:
        config_text = self.config_text()
        if resumed_step is None:
            log.info("Starting a run in %s", self.folder)
            if other := next((folder for folder in self._relatives if saved_checkpoints(folder)), None):
                log.info(
                    "%s has these recipes with other settings. To continue that run: omni fit --config %s",
                    other,
                    other / "config.yaml",
                )
        else:
            if (stored := self.folder / "config.yaml").exists():
                read_config(stored)  # which refuses that of a newer Omni
            run_folder.check_continuation(self.folder, config_text)
            log.info("Resuming the run in %s from step %d", self.folder, resumed_step)
        run_folder.save_config(self.folder, config_text)
        self.metrics.rewind(resumed_step)

    def _run_callbacks(self, saves: bool) -> list[Callback]:
        callbacks: list[Callback] = [RolloutLog(self.folder, self._get(self.config_init, "log"))]
        if saves:
            callbacks.append(Checkpoints(self.folder, self._get(self.config_init, "checkpoint"), self.metrics))
        return callbacks

    def config_text(self) -> str:
        return self._dump(self.options)

    def _dump(self, options: Any, skip_validation: bool = False) -> str:
        # Without `ckpt_path`, the saved configuration serves to resume and to validate alike.
        options = options.clone()
        options.pop("ckpt_path", None)
        return self._parser(self.subcommand).dump(options, skip_unset=False, skip_validation=skip_validation)


class ResolvedOptions(OmniCLI):
    """The options of `omni fit`, read on a login node, which has neither the GPUs nor a reason to build a trainer."""

    def check_hardware(self) -> None:
        """The job does."""

    def config_text(self) -> str:
        """For a job, which settles `auto` on its own GPUs."""
        options = self.options.clone()
        options.trainer.precision = self.given_precision
        return self._dump(options)

    def instantiate_classes(self) -> None:
        built = self.parser.instantiate(self.config)  # settings check their values as they are built
        self.module = _for_method(self.options.method, built.model)
        self.datamodule = built.data


def _for_method(method: str, grpo: GRPO) -> PolicyModule:
    """Both methods read the same `model` options, so that one overlay serves either."""
    if method == "grpo":
        return grpo
    objective = (grpo.shaping_settings, grpo.objective.advantage_settings, grpo.loss_settings)
    require(
        objective == (ShapingSettings(), AdvantageSettings(), LossSettings()),
        "model.shaping, model.advantage and model.loss have no effect with method sft. Remove them, or use grpo.",
    )
    return SFT(
        grpo.name_or_path,
        policy=grpo.policy_settings,
        lora=grpo.lora_settings,
        sharding=grpo.sharding_settings,
        optimizer=grpo.optimizer_settings,
    )
