"""Tells whether this machine has the models that a run takes from the hub."""

import json
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from omni.app.check.findings import Findings, Kind

_WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def check_weights(path: str, findings: Findings) -> None:
    """Adds a finding if some of the model's weights are not on this machine, and a run could not download them."""
    if not (missing := missing_weights(path)):
        return
    if Path(path).is_dir():
        findings.add(Kind.UNAVAILABLE, path, f"it lacks {missing}. Download or export it again.")
    elif constants.HF_HUB_OFFLINE:
        findings.add(Kind.UNAVAILABLE, path, f"the cache lacks {missing}. First run `omni prepare` online.")
    else:
        print(f"The first run will download the weights of {path}.")


def missing_weights(path: str) -> str | None:
    """Says in words which of a model's weights this machine lacks, or None if it has all. The hub is not asked."""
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
