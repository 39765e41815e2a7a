"""`omni export` and `omni average`: from a run's checkpoints to a Hugging Face folder."""

import argparse
import json
import logging
import os
import shutil
import signal
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from omni.app.export.trained_weights import MergedAdapters, TrainedWeights
from omni.app.options import held_out, precision
from omni.app.run import formats
from omni.app.run.folder import RunFolder
from omni.modules.errors import OmniError, require
from omni.modules.families.family import Family, as_ids
from omni.modules.families.loading import model_folder, read_family, weight_files
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.training import LoRASettings
from omni.modules.sharding.store import StoredCheckpoint

log = logging.getLogger(__name__)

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
    if "SLURM_JOB_ID" in os.environ:  # the warning of the time limit reaches every step of a job
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    export(**vars(parser.parse_args(arguments)))


def export(run: Path, out: Path, steps: Sequence[int] = (), float32: bool = False, overwrite: bool = False) -> None:
    """Write the mean of the checkpoints at `steps`, or the latest one."""
    run_folder = RunFolder(run)
    model = run_folder.read_config()["model"]
    check_target(out, overwrite)
    steps = sorted({run_folder.choose_step(step) for step in steps} or {run_folder.choose_step(None)})
    try:
        family = read_family(model["name_or_path"], PolicySettings(**model["policy"]))
    except OmniError as error:
        raise OmniError(f"The export needs the source model that {run / 'config.yaml'} names. {error}") from error
    checkpoints = [StoredCheckpoint(run_folder.checkpoints()[step]) for step in steps]
    lora = LoRASettings(**model["lora"])
    weights = MergedAdapters(family, checkpoints, lora) if lora.rank else TrainedWeights(family, checkpoints)
    source = model_folder(family.path)
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as scratch:
            folder = Path(scratch, "new")
            _copy_side_files(source, folder, family)
            dtypes = _write_weights(weight_files(source), folder, weights, float32)
            data = held_out.for_export(run_folder.checkpoints()[steps[-1]])
            record = {"source": model["name_or_path"], "steps": steps, "data": data}
            _write_json(folder / held_out.EXPORT_RECORD, {"format_version": formats.EXPORT.version, **record})
            if out.exists():
                out.rename(Path(scratch, "old"))
            folder.rename(out)
    except (OSError, SafetensorError) as error:
        raise OmniError(f"Cannot write {out} ({error}). Free some space or choose another folder.") from error
    log.info("Wrote step %s of %s to %s", " + ".join(map(str, steps)), run, out)
    if dtypes != {torch.float32} and precision.stored_precision(run_folder) == precision.FLOAT32:
        log.warning("The run computed in float32, and 16-bit weights round small updates away. --float32 keeps them.")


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
                unplaced.discard(name)
                dtypes.add(dtype)
            save_file(tensors, folder / file.name, source.metadata() or {"format": "pt"})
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
    folder.mkdir()
    for file in source.iterdir():
        if file.is_file() and file.suffix not in _OTHER_WEIGHTS and not file.name.startswith("."):
            shutil.copyfile(file, folder / file.name)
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


def check_target(out: Path, overwrite: bool) -> None:
    """Refuse to write over anything but an earlier export, and over that only if asked to."""
    if not out.exists() or (out.is_dir() and not any(out.iterdir())):
        return
    require(
        (out / held_out.EXPORT_RECORD).is_file(), f"{out} exists and is not an earlier export. Choose a new folder."
    )
    require(overwrite, f"{out} exists. Choose a new folder, or add --overwrite.")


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
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
