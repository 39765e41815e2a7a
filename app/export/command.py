"""`omni export` and `omni average`: from a run's checkpoints to a Hugging Face folder."""

import argparse
import json
import logging
import os
import shutil
import signal
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch
from safetensors import safe_open

from omni.app.export.target import check_not_the_source, check_target, exporting, list_files
from omni.app.export.trained_weights import MergedAdapters, TrainedWeights
from omni.app.options import held_out, precision
from omni.app.run import formats
from omni.app.run.folder import RunFolder
from omni.app.run.origin import as_seen_from_here
from omni.app.run.records import Record
from omni.modules.common.files import write_whole, writing
from omni.modules.common.tensor_files import write_safetensors
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family, as_ids
from omni.modules.families.identity import BASE_MODEL, UNCONFIRMED, at_stored_commit, check_same_model, identify
from omni.modules.families.loading import model_folder, read_family, weight_files
from omni.modules.settings.lora import LoRASettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.sharding.store import StoredCheckpoint, verify

log = logging.getLogger(__name__)

Settings = TypeVar("Settings")

_OTHER_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".onnx", ".gguf", ".h5", ".msgpack")


def main(arguments: Sequence[str]) -> None:
    """`omni export`."""
    parser = argparse.ArgumentParser("omni export", allow_abbrev=False)
    parser.add_argument("--step", dest="steps", type=int, nargs=1, default=[], metavar="N", help="Default: latest.")
    _parse_and_export(parser, arguments)


def average(arguments: Sequence[str]) -> None:
    """`omni average`."""
    parser = argparse.ArgumentParser("omni average", allow_abbrev=False)
    parser.add_argument("--steps", type=step_numbers, required=True, metavar="N,N,...", help="The steps to average.")
    _parse_and_export(parser, arguments)


def _parse_and_export(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="The run folder.")
    parser.add_argument("out", type=Path, metavar="OUT", help="The Hugging Face folder to write.")
    parser.add_argument("--float32", action="store_true", help="Write float32 instead of the source's dtypes.")
    parser.add_argument("--overwrite", action="store_true", help="Replace an earlier export at OUT.")
    parser.add_argument(
        "--model.name_or_path",
        dest="source",
        metavar="NAME",
        help="The run's base model, if it has moved.",
    )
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
) -> None:
    """Write the mean of the checkpoints at `steps`, or the latest one. `source` replaces the run's `name_or_path`."""
    run_folder = RunFolder(run)
    model = as_seen_from_here(run_folder, run_folder.read_whole_config())["model"]
    check_target(out, overwrite)
    verify_weights = partial(verify, weights_only=True)
    steps = sorted(set(map(run_folder.choose_step, steps))) or [run_folder.choose_step(None, check=verify_weights)]
    paths = [run_folder.checkpoints()[step] for step in steps]
    for path in paths:
        verify_weights(path)
    checkpoints = [StoredCheckpoint(path) for path in paths]
    name = source or model["name_or_path"]
    family = _source_family(name, _settings(PolicySettings, model["policy"], run_folder), checkpoints, run_folder)
    if source and BASE_MODEL not in checkpoints[0].outline:
        log.warning(UNCONFIRMED, source)
    lora = _settings(LoRASettings, model["lora"], run_folder)
    weights = MergedAdapters(family, checkpoints, lora) if lora.rank else TrainedWeights(family, checkpoints)
    source_folder = model_folder(family.path)
    configured = Path(model["name_or_path"]).expanduser()
    check_not_the_source(
        out, [configured, source_folder, *(file.resolve().parent for file in weight_files(source_folder))]
    )
    with exporting(out) as folder:
        _copy_side_files(source_folder, folder, family)
        dtypes = _write_weights(weight_files(source_folder), folder, weights, float32)
        record = {
            "format_version": formats.EXPORT.version,
            "source": source or run_folder.read_config()["model"]["name_or_path"],
            "steps": steps,
            "data": held_out.for_export(paths[-1]),
            "files": list_files(folder),
        }
        _write_json(folder / held_out.EXPORT_RECORD, record)
    log.info("Wrote step %s of %s to %s", " + ".join(map(str, steps)), run, out)
    if dtypes != {torch.float32} and precision.stored_precision(run_folder) == precision.FLOAT32:
        log.warning("The run computed in float32, and 16-bit weights round small updates away. --float32 keeps them.")


def _settings(kind: type[Settings], stored: Record, run_folder: RunFolder) -> Settings:
    try:
        return kind(**stored)
    except TypeError as error:
        raise OmniError(f"{run_folder.config_file} has a wrong key or value ({error}). Mend it.") from error


def _source_family(
    name: str, settings: PolicySettings, checkpoints: Sequence[StoredCheckpoint], run: RunFolder
) -> Family:
    """The family of the model from which the checkpoints were trained. Any other model is refused."""
    identities = [checkpoint.outline[BASE_MODEL] for checkpoint in checkpoints if BASE_MODEL in checkpoint.outline]
    try:
        family = read_family(at_stored_commit(name, identities[0]) if identities else name, settings)
    except OmniError as error:
        raise OmniError(
            f"The export needs the source model that {run.config_file} names. If {name} has moved, give its place "
            f"as --model.name_or_path. {error}"
        ) from error
    if identities:
        folder = model_folder(family.path)
        weight_files(folder)  # a file that is missing does not make another model
        found = identify(name, str(folder))
        for identity in identities:
            check_same_model(identity, found)
    return family


def _write_weights(files: Sequence[Path], folder: Path, weights: TrainedWeights, float32: bool) -> set[torch.dtype]:
    """Copy the source's files one at a time, with the trained tensors replaced. Returns the dtypes of those."""
    unplaced = weights.names()
    dtypes = set()
    total = 0
    for file in files:
        tensors = {}
        with safe_open(file, "pt") as source:
            for name in source.keys():  # noqa: SIM118 (not a dict)
                original = source.get_tensor(name)
                dtype = torch.float32 if float32 and original.is_floating_point() else original.dtype
                if (trained := weights.replace(name, original)) is None:
                    tensors[name] = original.to(dtype)
                    continue
                require(trained.shape == original.shape, f"{name} in {file} has changed its shape since the run began.")
                tensors[name] = trained.to(dtype, copy=True).contiguous()
                require(
                    tensors[name].isfinite().all(),
                    f"{name} is not finite in {dtype}: the run has diverged, or its checkpoint is damaged. Nothing was "
                    "exported. Choose an earlier step.",
                )
                unplaced.discard(name)
                dtypes.add(dtype)
            write_safetensors(tensors, folder / file.name, source.metadata() or {"format": "pt"})
        total += sum(tensor.nbytes for tensor in tensors.values())
    require(not unplaced, f"The source model has no place for {len(unplaced)} trained tensors: {sorted(unplaced)[:3]}.")
    if (index := folder / "model.safetensors.index.json").exists():
        content = json.loads(index.read_text(encoding="utf-8"))
        _write_json(index, content | {"metadata": {**content.get("metadata", {}), "total_size": total}})
    if float32:
        config = folder / "config.json"
        _write_json(config, _as_float32(json.loads(config.read_text(encoding="utf-8"))))
    return dtypes


def _copy_side_files(source: Path, folder: Path, family: Family) -> None:
    """Copy all but the weights: the configuration, the tokenizer, the processor and so on."""
    for file in source.iterdir():
        if file.is_file() and file.suffix not in _OTHER_WEIGHTS and not file.name.startswith("."):
            with writing(folder / file.name) as copy:
                shutil.copyfile(file, copy)
    if family.settings.processor_kwargs:  # so that it is served the images it was trained on
        family.save_processor(folder)
    _declare_turn_end(folder / "generation_config.json", family)


def _declare_turn_end(file: Path, family: Family) -> None:
    """Make whoever generates from the export stop where the rollouts did."""
    generation = family.generation_config()
    if family.turn_end_id is None or family.turn_end_id in as_ids(generation.eos_token_id):
        return
    fields = json.loads(file.read_text(encoding="utf-8")) if file.exists() else generation.to_diff_dict()
    fields.pop("_from_model_config", None)  # with it, transformers may go back to the values of config.json
    _write_json(file, fields | {"eos_token_id": family.stop_ids})


def step_numbers(text: str) -> list[int]:
    """Read the value of a flag such as `--steps 10,20`."""
    try:
        return [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"write step numbers with commas between them, not {text!r}") from None


def _as_float32(config: dict[str, Any]) -> dict[str, Any]:
    nested = {name: _as_float32(value) for name, value in config.items() if isinstance(value, dict)}
    return config | nested | {name: "float32" for name in ("dtype", "torch_dtype") if name in config}


def _write_json(path: Path, content: dict[str, Any]) -> None:
    write_whole(path, json.dumps(content, indent=2) + "\n")
