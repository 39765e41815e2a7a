"""What a run takes from the hub: whether this machine has it, and `omni prepare`, which fetches it."""

import json
from collections.abc import Sequence
from pathlib import Path

import datasets
import huggingface_hub
from huggingface_hub import constants

from omni.app.check.findings import Findings, Kind
from omni.app.cli import ResolvedOptions
from omni.datamodules import PromptDataModule
from omni.datamodules.datamodule import Split
from omni.datamodules.sources import Source, open_source
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.loading import load_family, model_folder
from omni.modules.methods.base import PolicyModule

SPLITS: tuple[Split, ...] = ("train", "validation")

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
_USAGE = """\
usage: omni prepare --config RECIPE.yaml [--KEY VALUE ...]

Download and convert all that `omni fit` with these options needs, so that it runs offline."""


def prepare(arguments: Sequence[str]) -> None:
    if {"-h", "--help"} & set(arguments):
        print(_USAGE)
        return
    module, data = read_recipe(arguments)
    for split in SPLITS:
        for name in data.datasets(split):
            print(f"{name} ({split}): {len(open_dataset(data, split, name)):,} rows", flush=True)
    # Loading the family also records which optional files do not exist; offline, nobody could be asked.
    for path in (load_family(module.name_or_path, module.policy_settings).path, *reward_models(data)):
        _download(path)
        missing = missing_weights(path)
        require(not missing, f"{path} lacks {missing}. Choose a model with safetensors or PyTorch weights.")
        print(f"{path}: ready", flush=True)
    if data.allow_media_urls:
        print("Media that rows name by URL are not cached. Download them, and give their paths.")
    print(
        f"Downloads are in {constants.HF_HUB_CACHE}, and converted data in {datasets.config.HF_DATASETS_CACHE}.\n"
        "Let the cluster see both, through the same HF_HOME, and set HF_HUB_OFFLINE=1 there."
    )


def read_recipe(arguments: Sequence[str]) -> tuple[PolicyModule, PromptDataModule]:
    resolved = ResolvedOptions(list(arguments), run=False)
    return resolved.module, resolved.datamodule


def open_dataset(data: PromptDataModule, split: Split, name: str) -> Source:
    """Whatever its rows are like."""
    return open_source(name, data.datasets(split)[name], split, data.media_roots, data.allow_media_urls, None)


def reward_models(data: PromptDataModule) -> list[str]:
    parts = [part for split in SPLITS for settings in data.datasets(split).values() for part in settings.rewards or ()]
    names = {part.options.get("name_or_path") for part in parts if part.name == "reward_model"}
    return sorted(str(Path(str(name)).expanduser()) for name in names if name)


def check_weights(path: str, findings: Findings) -> None:
    if not (missing := missing_weights(path)):
        return
    if Path(path).is_dir():
        findings.add(Kind.UNAVAILABLE, path, f"it lacks {missing}. Download or export it again.")
    else:
        kind = Kind.UNAVAILABLE if constants.HF_HUB_OFFLINE else Kind.UNCACHED
        findings.add(kind, path, f"the cache lacks {missing}. For a run offline, first run `omni prepare` online.")


def missing_weights(path: str) -> str | None:
    """In words. It looks at this machine only."""
    config = Path(path, "config.json") if Path(path).is_dir() else _cached_config(path)
    if config is None:
        return "all its files"
    folder = config.parent
    for name in _WEIGHTS:
        if (folder / name).is_file():
            return None
        if (index := folder / f"{name}.index.json").is_file():
            shards = set(json.loads(index.read_text(encoding="utf-8"))["weight_map"].values())
            absent = sorted(shard for shard in shards if not (folder / shard).is_file())
            return f"{len(absent)} of its {len(shards)} weight files, such as {absent[0]}" if absent else None
    return "its weights"


def _cached_config(name: str) -> Path | None:
    try:
        found = huggingface_hub.try_to_load_from_cache(name, "config.json")
    except ValueError:  # not a name that the hub could have
        return None
    return Path(found) if isinstance(found, str) else None


def _download(path: str) -> None:
    model_folder(path)
    if missing_weights(path) and not Path(path).is_dir():  # older reward models have no safetensors
        try:
            huggingface_hub.snapshot_download(path, allow_patterns="pytorch_model*.bin")
        except OSError as error:
            raise OmniError(f"Cannot download {path}: {first_line(error)}") from error
