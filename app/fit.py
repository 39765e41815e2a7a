"""`omni fit`, which starts or resumes a run in its folder, and `omni validate`."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path

import yaml
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import Logger

from omni.app.memory.start import plan_start
from omni.app.options import held_out
from omni.app.options.automatic import precision
from omni.app.options.options import TRAINED_PARTS, Options
from omni.app.options.parser import parse_options
from omni.app.options.stored_runs import base_model_of
from omni.app.options.strategies import as_list
from omni.app.run.folder import RunFolder
from omni.app.run.logs.metrics_log import MetricsLog, TensorBoardLog
from omni.app.run.origin import as_seen_from_here, one_spelling, save_origin, with_paths
from omni.app.run.progress import before_and_after
from omni.app.run.records import flatten
from omni.app.run.rollout_log import RolloutLog
from omni.app.run.saving.checkpoints import Checkpoints
from omni.app.run.saving.owed_validation import ResumingTrainer, owes_validation
from omni.app.run.start import Start
from omni.app.run.stops.causes import explaining_monitors
from omni.app.run.stops.failures import on_failure_of_a_rank
from omni.app.run.stops.stopping import Stopped
from omni.app.run.stops.unplayable import RefuseUnplayable
from omni.app.run.summary import Summary
from omni.app.run.terminal import show
from omni.modules.common.console import outlast_console
from omni.modules.distributed.ranks import ALONE
from omni.modules.engines.server.client import ServerLost
from omni.modules.errors import OmniError, require
from omni.modules.methods.base import warn_of_failure
from omni.modules.methods.display.early_stop import early_stop
from omni.modules.sharding.store import StoredCheckpoint, verify
from omni.modules.sharding.strategy import RowCheckpoints

log = logging.getLogger(__name__)

Changes = dict[str, str]  # by the key of each option that has changed: a line that says how

_MODEL = "model.name_or_path"
# A run with another value of one of these is another run, not a continuation. The model is known by its weights.
_IDENTITY_KEYS = (
    "method",
    *(f"model.policy.{name}" for name in TRAINED_PARTS),
    *(f"model.lora.{name}" for name in ("rank", "alpha", "targets")),
)


def main(arguments: Sequence[str]) -> None:
    options = parse_options(arguments, "fit")
    outlast_console()
    fit(options)


def fit(options: Options) -> Trainer:
    """Train until the run is finished. A run that is to stop earlier is saved, and its first rank raises `Stopped`."""
    folder = options.folder
    start = Start(folder)
    checkpoints = Checkpoints(folder, options.checkpoint, options.data)
    trainer = _build_trainer(options, checkpoints, start)
    rescuing = on_failure_of_a_rank(partial(checkpoints.rescue.beside_training, trainer))
    with start.in_charge() if trainer.is_global_zero else nullcontext(), rescuing:
        changes = _changed_settings(options)
        plan = cache(partial(plan_start, options, trainer, trains=True))
        if not _is_finished(options, max(folder.checkpoints(), default=None)):
            plan()  # before the ranks connect, which takes memory of the GPU
        resumed_step = _latest_undamaged_step(folder, trainer)
        checkpoint = _starting_checkpoint(options, resumed_step)
        trainer.owes_validation = resumed_step is not None and owes_validation(folder, resumed_step)
        if resumed_step is not None and _is_finished(options, resumed_step) and not trainer.owes_validation:
            if trainer.is_global_zero:  # no model need be loaded
                _say_finished_already(options, resumed_step, changes)
            return trainer
        module = plan().build_module()
        model = options.model.name_or_path
        if state := held_out.of_checkpoint(checkpoint) if checkpoint else held_out.for_new_run(model):
            options.data.follow(state)
        if trainer.is_global_zero:
            _prepare_folder(options, start, resumed_step, changes)
            start.note_logger_folders(_logger_folders(options))
        stop = None
        try:
            with explaining_monitors():
                trainer.fit(module, datamodule=options.data, ckpt_path=checkpoint, weights_only=True)
        except Stopped as stopped:
            stop = stopped
        except ServerLost as error:
            if (stop := checkpoints.preemption) is None:
                remedy = f"Start the servers with `omni serve`; the same command then continues the run in {folder}"
                raise OmniError(f"{error}. {remedy}") from error
        only_validated = trainer.owes_validation and stop is None and trainer.global_step == resumed_step
        if only_validated:
            start.note_step()
    if not trainer.is_global_zero:  # they end well even after a stop, or Lightning would kill the first rank
        return trainer
    if stop is not None:
        print(f"{stop}. The same command resumes the run in {folder}", flush=True)
        raise stop
    if ended := early_stop(trainer, as_list(options.trainer.arguments["callbacks"])):
        show(ended)
        if folder.config_file.exists():
            print(f"The run is in {folder}")
            _say_outcome(folder)
    # How long an epoch is shows only once the data is open.
    elif trainer.global_step == resumed_step and not only_validated:
        _say_finished_already(options, trainer.global_step, changes)
    elif folder.config_file.exists():
        print(f"Finished at step {trainer.global_step}. The run is in {folder}")
        _say_outcome(folder)
    else:
        print(f"Nothing was trained, because the run would end at step {trainer.global_step}. Raise trainer.max_steps.")
    return trainer


def validate(arguments: Sequence[str]) -> None:
    """`omni validate`. It prints its figures, and writes nothing into the run folder."""
    options = parse_options(arguments, "validate")
    trainer = options.build_trainer([RefuseUnplayable(options.data)])
    if trainer.is_global_zero:
        untrained = f"{options.model.name_or_path} as it is; --ckpt_path picks a checkpoint"
        log.info("Validating %s.", options.ckpt_path or untrained)
    module = plan_start(options, trainer, trains=False).build_module()
    state = held_out.of_checkpoint(options.ckpt_path) if options.ckpt_path else held_out.of_options(options)
    if state is not None:
        options.data.follow(state)
    trainer.validate(
        module, datamodule=options.data, ckpt_path=options.ckpt_path, verbose=options.verbose, weights_only=True
    )


def _build_trainer(options: Options, checkpoints: Checkpoints, start: Start) -> ResumingTrainer:
    """Build the Trainer with the callbacks and loggers that fill the run folder."""
    given = options.trainer.arguments
    loggers: list[Logger] = [MetricsLog(options.folder, start)]
    if given["logger"] is not False:
        loggers.append(TensorBoardLog(start))
    callbacks = [RefuseUnplayable(options.data), Summary(options.data), RolloutLog(options.folder, options.log, start)]
    if given["enable_checkpointing"] is False:
        return options.build_trainer(callbacks, loggers)
    return options.build_trainer([*callbacks, checkpoints], loggers, first=[checkpoints.rescue])


def _logger_folders(options: Options) -> list[Path]:
    """The folders on this machine that the user's loggers will write for this run alone."""
    folders = (logger.log_dir for logger in as_list(options.trainer.arguments["logger"]))
    return [Path(folder) for folder in folders if folder]


def _is_finished(options: Options, step: int | None) -> bool:
    return step is not None and 0 <= options.trainer.max_steps <= step


def _latest_undamaged_step(folder: RunFolder, trainer: Trainer) -> int | None:
    """Ranks that shard the model share the reading. Otherwise each will load all of the checkpoint anyway."""
    ranks = ALONE
    if isinstance(trainer.strategy, RowCheckpoints) and trainer.world_size > 1 and folder.checkpoints():
        ranks = trainer.strategy.start_ranks()
    return folder.latest_whole_step(warn=trainer.is_global_zero, check=partial(verify, ranks=ranks))


def _starting_checkpoint(options: Options, resumed_step: int | None) -> Path | None:
    """The folder's own latest checkpoint, or else that of `--ckpt_path`. Refuses whatever would overwrite a run."""
    saved = options.folder.checkpoints()
    if resumed_step is None:
        require(
            not saved,
            f"None of the checkpoints in {options.folder} can be read, and starting over would overwrite them. "
            "Mend or remove them, or set another trainer.default_root_dir.",
        )
        return options.ckpt_path
    require(
        options.ckpt_path is None or options.ckpt_path.resolve() == saved[resumed_step].resolve(),
        f"{options.folder} has checkpoints of its own. Drop --ckpt_path to continue from the latest, or set "
        "another trainer.default_root_dir to branch.",
    )
    return saved[resumed_step]


def _prepare_folder(options: Options, start: Start, resumed_step: int | None, changes: Changes) -> None:
    """Say whether the run starts or resumes, store its configuration, and set aside metrics that it will repeat."""
    folder = options.folder
    if resumed_step is None:
        log.info("Starting a run in %s", folder)
        if other := next((related for related in options.related_folders if related.checkpoints()), None):
            advice = f"To continue that run: omni fit --config {other.config_file}"
            log.info("%s has these recipes with other settings. %s", other, advice)
    else:
        if changes:
            log.warning("The configuration has changed since the last start:\n  %s", "\n  ".join(changes.values()))
        log.info("Resuming the run in %s from step %d", folder, resumed_step)
    folder.read_metrics()  # those of a newer Omni are refused now, and not after a step
    if not _is_finished(options, resumed_step):  # else it only validates
        start.write(partial(folder.save_config, options.config_text))
        start.write(partial(save_origin, folder, flatten(options.config_text)["trainer.default_root_dir"]))
    start.write(partial(folder.rewind_metrics, resumed_step))


def _changed_settings(options: Options) -> Changes:
    """How these options differ from those of the run that they resume. Refuses another model."""
    folder = options.folder
    if not (folder.checkpoints() and folder.config_file.exists()):
        return {}
    configs = (as_seen_from_here(folder, folder.read_whole_config(), warn=False), yaml.safe_load(options.config_text))
    before, now = map(flatten, configs)
    spelled_before, spelled_now = (flatten(with_paths(config, one_spelling)) for config in configs)
    del now["trainer.default_root_dir"]
    if precision.canonical(before.get("trainer.precision")) == options.trainer.precision:
        del now["trainer.precision"]
    differing = [key for key in now if key in before and spelled_before[key] != spelled_now[key]]
    changes = {key: f"{key}: {before[key]} -> {now[key]}" for key in differing}
    identity_keys = list(_IDENTITY_KEYS)
    if _MODEL in changes and not base_model_of(folder) and not _has_moved(before[_MODEL], now[_MODEL]):
        identity_keys.append(_MODEL)  # checkpoints of the first release do not know their model
    if key := next((key for key in identity_keys if key in changes), None):
        raise OmniError(
            f"{options.folder} holds a run of another model ({changes[key]}). Set another trainer.default_root_dir."
        )
    return changes


def _has_moved(old: str, new: str) -> bool:
    """Whether a model's folder is gone, and another has its name."""
    return Path(old).name == Path(new).name and Path(new).expanduser().is_dir() and not Path(old).expanduser().exists()


def _say_finished_already(options: Options, step: int, changes: Changes) -> None:
    folder = options.folder
    print(f"The run in {folder} was already finished, at step {step}. Nothing was trained, and nothing in it changed.")
    warn_of_failure(StoredCheckpoint(folder.checkpoints()[step]).outline)
    if changes:
        show("These settings differ from the run's, and were not applied:", *(f"  {line}" for line in changes.values()))
    limit = "max_steps" if 0 <= options.trainer.max_steps <= step else "max_epochs"
    print(f"For a new run, set another --trainer.default_root_dir. To continue this one, raise --trainer.{limit}.")
    _say_outcome(folder)


def _say_outcome(folder: RunFolder) -> None:
    if summary := before_and_after(folder.read_metrics()[0]):
        print(summary)
