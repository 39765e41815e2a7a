"""How a run knows its base model: by a fingerprint of the weights, and on the hub also by their commit."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import xxhash
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from omni.modules.common.tensor_files import checksum
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.loading import model_folder

log = logging.getLogger(__name__)

BASE_MODEL = "base_model"  # a checkpoint's key. Those of the first release lack it.
UNCONFIRMED = "The run is of the first release, so Omni cannot confirm that %s is the model from which it began."
_BUILT_IN = "builtin:"

_SETTINGS_FILES = ("config.json", "chat_template.*", "tokenizer*.json", "*processor_config.json")

Identity = Mapping[str, Any]  # `name`, `fingerprint`, `commit`, and under `files` a hash of each settings file


def identify(name: str, path: str, ranks: Ranks = ALONE) -> Identity:
    """The identity of a model whose weights are on this machine. All `ranks` must ask, and each reads its share.

    The fingerprint covers each tensor's name, dtype, shape and values. It is the same for a copy, also for one that is
    cut into other files. This is a stored format.
    """
    folder = Path(path)
    if not folder.is_dir() and isinstance(config := try_to_load_from_cache(path, "config.json"), str):
        folder = Path(config).parent

    def own_sum() -> int:
        try:
            return sum(xxhash.xxh3_128_intdigest(entry.encode()) for entry in _checksums(folder, ranks))
        except (OSError, SafetensorError) as error:
            raise OmniError(f"Cannot read the weights of {name} ({first_line(error)}). Fetch them again.") from error

    fingerprint = f"{sum(ranks.gather(own_sum)) % 2**128:032x}"
    commit = folder.name if folder.parent.name == "snapshots" else None
    settings = (file for pattern in _SETTINGS_FILES for file in sorted(folder.glob(pattern)))
    files = {file.name: xxhash.xxh3_64_hexdigest(file.read_bytes()) for file in settings}
    return {"name": name, "fingerprint": fingerprint, "commit": commit, "files": files}


def check_same_model(stored: Identity | None, found: Identity, warn: Callable[[str], None] = log.warning) -> None:
    """Refuse weights other than those from which a checkpoint was trained, and warn of other settings."""
    if stored is None:
        return
    if stored["name"] == found["name"] and found["name"].startswith(_BUILT_IN):
        return  # each machine builds it for itself, and may round otherwise
    commit = f" at commit {stored['commit']}" if stored["commit"] else ""
    require(
        stored["fingerprint"] == found["fingerprint"],
        f"The checkpoint is of another model: {found['name']} does not hold the weights that {stored['name']}{commit} "
        "held when the run began. Give a copy of those as --model.name_or_path, or start a run in a new folder.",
    )
    if edited := [name for name, digest in found["files"].items() if stored["files"].get(name, digest) != digest]:
        warn(f"Since the checkpoint was saved, {found['name']} has another {' and '.join(edited)}. That is used now.")


def is_on_hub(name: str) -> bool:
    return not name.startswith(_BUILT_IN) and not Path(name).expanduser().exists()


def at_stored_commit(name: str, stored: Identity | None) -> str:
    """What to load for a model of the hub: its name, or, if it has changed there, the folder of the run's commit."""
    if stored is None or not stored["commit"] or not is_on_hub(name):
        return name
    try:
        if Path(cached_file(name, "config.json") or "").parent.name == stored["commit"]:
            return name
        folder = model_folder(name, stored["commit"])
    except (OSError, ValueError, OmniError):  # the fingerprint decides whether today's weights will do
        return name
    log.info("%s has changed on the hub. The run keeps commit %s, with which it began.", name, stored["commit"])
    return str(folder)


def _checksums(folder: Path, ranks: Ranks) -> Iterator[str]:
    """The name and the checksum of each tensor of this rank's share. PyTorch's older files are hashed whole."""
    index = folder / "model.safetensors.index.json"
    names = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {"model.safetensors"}
    files = [folder / name for name in sorted(names) if (folder / name).exists()]
    for file in files:
        with safe_open(file, "pt") as tensors:
            for name in ranks.share(sorted(tensors.keys())):
                yield f"{name} {checksum(tensors.get_tensor(name))}"
    if files:
        return
    for file in ranks.share(sorted(folder.glob("pytorch_model*.bin"))):
        with file.open("rb") as content:
            yield f"{file.name} {hashlib.file_digest(content, xxhash.xxh3_64).hexdigest()}"
