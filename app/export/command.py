"""`omni export` and `omni average`: from checkpoints to a Hugging Face folder."""

import argparse
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from omni.app.export.flags import average_parser, export_parser
from omni.app.export.flags import step_numbers as step_numbers  # programs import it from here
from omni.app.export.source import SavedModel, find_saved
from omni.app.options import held_out
from omni.app.options.automatic import precision
from omni.app.run.folder import RunFolder
from omni.app.run.records import Record
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family
from omni.modules.families.identity import (
    ADAPTER,
    BASE_MODEL,
    UNCONFIRMED,
    at_stored_commit,
    check_same_model,
    identify,
)
from omni.modules.families.loading import model_folder, read_family, weight_files
from omni.modules.methods.checkpoints import ARGUMENTS, DATA_STATE, as_settings
from omni.modules.methods.export.result import StepWeights, TrainingResult
from omni.modules.methods.export.target import check_target
from omni.modules.methods.export.writing import write_export
from omni.modules.methods.history import HEADLINE_METRICS, History, validation
from omni.modules.methods.stated import stated_settings
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.sharding.store import StoredCheckpoint

log = logging.getLogger(__name__)


def main(arguments: Sequence[str]) -> None:
    """`omni export`."""
    _parse_and_export(export_parser(), arguments)


def average(arguments: Sequence[str]) -> None:
    """`omni average`."""
    _parse_and_export(average_parser(), arguments)


def _parse_and_export(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    if "SLURM_JOB_ID" in os.environ:  # the warning of the time limit reaches every step of a job
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    export(**vars(parser.parse_args(arguments)))


def export(
    run: Path,
    out: Path,
    steps: Sequence[int] = (),
    float32: bool = False,
    overwrite: bool = False,
    source: str | None = None,
    adapter: bool = False,
    policy: Record | None = None,
    lora: Record | None = None,
) -> None:
    """Write the mean of the checkpoints at `steps`, or the latest one.

    `source` replaces the run's `name_or_path`, and `policy` and `lora` lie over its settings.
    """
    out = Path(out).expanduser()
    check_target(out, overwrite)
    found = [find_saved(Path(run), step) for step in sorted(set(steps))] or [find_saved(Path(run))]
    saved = found[-1]
    checkpoints = [StoredCheckpoint(each.checkpoint) for each in found]
    where = saved.run.config_file if saved.run else saved.checkpoint
    name = source or saved.model.get("name_or_path")
    if name is None:
        raise OmniError(
            f"{where} is of the first release, which did not store the model's settings. Name its base model with "
            "--model.name_or_path, and give any processor_kwargs as --model.policy '{processor_kwargs: {...}}'."
        )
    # An export runs no pass, so no length can be too long for the model.
    settings = as_settings(PolicySettings, saved.model["policy"] | (policy or {}) | {"context_length": 2}, where)
    family = _source_family(name, settings, checkpoints, where)
    if source and BASE_MODEL not in checkpoints[0].outline:
        log.warning(UNCONFIRMED, source)
    result = TrainingResult(
        family=family,
        source=source or _as_typed(saved, checkpoints[-1].outline),
        protected=[saved.model.get("name_or_path") or name],
        weights=[StepWeights.of_checkpoint(checkpoint) for checkpoint in checkpoints],
        lora=_lora(saved, lora or {}, checkpoints[0].outline, where),
        fingerprint=checkpoints[-1].outline.get(BASE_MODEL, {}).get("fingerprint"),
        history=_history(saved, checkpoints[-1].outline),
        held_out=held_out.for_export(saved.checkpoint),
    )
    write_export(result, out, adapter, float32)
    kind = "the adapter of step" if adapter else "step"
    files = " + ".join(str(each.checkpoint) for each in found)
    log.info("Wrote %s %s of %s to %s", kind, " + ".join(map(str, result.steps)), files, out)


def _as_typed(saved: SavedModel, outline: Record) -> str:
    """The name of the run's model as the user gave it, and not the path at which it has been found."""
    return (saved.run.read_config()["model"] if saved.run else outline[ARGUMENTS])["name_or_path"]


def _lora(saved: SavedModel, given: Record, outline: Record, where: Path) -> LoRASettings:
    settings = as_settings(LoRASettings, saved.model["lora"] | given, where)
    if "lora_alpha" not in outline:
        require(not settings.rank, f"{saved.checkpoint} holds whole weights, so model.lora.rank must be 0.")
        return settings
    require(settings.rank, f"{saved.checkpoint} does not tell its adapters' rank. Add --model.lora '{{rank: N}}'.")
    alpha = outline["lora_alpha"]
    require(settings.alpha == alpha, f"The checkpoint's adapters were trained with model.lora.alpha {alpha}. Set that.")
    return settings


def _source_family(name: str, settings: PolicySettings, checkpoints: Sequence[StoredCheckpoint], where: Path) -> Family:
    """The family of the model from which the checkpoints were trained. Any other model is refused."""
    identities = [checkpoint.outline[BASE_MODEL] for checkpoint in checkpoints if BASE_MODEL in checkpoint.outline]
    try:
        family = read_family(at_stored_commit(name, identities[0]) if identities else name, settings)
    except OmniError as error:
        raise OmniError(
            f"The export needs the source model that {where} names. If {name} has moved, give its place "
            f"as --model.name_or_path. {error}"
        ) from error
    if identities:
        folder = model_folder(family.path)
        if not any(folder.glob("pytorch_model*.bin")):
            weight_files(folder)  # a file that is missing does not make another model
        found = identify(name, str(folder))
        for identity in identities:  # a checkpoint holds all of the adapter from which its run began
            check_same_model({**identity, ADAPTER: found.get(ADAPTER)}, found)
    return family


def _history(saved: SavedModel, outline: Record) -> History:
    """That of the checkpoint. A run folder adds what was measured later, and what the first release did not store."""
    history = History.of_checkpoint(outline)
    if saved.run is None:
        return history
    config = saved.run.read_config()
    _add_logged_validations(history, saved.run)
    train = config["data"]["train"]
    commits = outline.get(DATA_STATE, {}).get("hub_commits", {})
    history.precision = history.precision or precision.stored_precision(saved.run)
    first = history.stages[0]
    if not first.method:
        first.method = config.get("method", "grpo")
        first.datasets = list(train) if isinstance(train, dict) else [Path(str(train)).stem]
        first.hub_datasets = list(commits)
        if len(history.stages) == 1:  # else the configuration is that of a later stage
            first.settings = stated_settings(first.method, saved.model)
    return history


def _add_logged_validations(history: History, run: RunFolder) -> None:
    series, _ = run.read_series()
    by_step: dict[int, dict[str, Any]] = {}
    for name in HEADLINE_METRICS:
        for step, value in series.get(f"val/{name}", {}).items():
            by_step.setdefault(step, {})[name] = value
    for step, metrics in by_step.items():
        stage = history.stage_of(step)
        if stage.validation_at(step) is None:
            stage.add_validation(validation(step, metrics))
