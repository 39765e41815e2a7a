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

from omni.modules.common.tensor_files import checksum
from omni.modules.distributed.ranks import ALONE, Ranks
from omni.modules.errors import OmniError, first_line, require
from omni.modules.families.loading import at_revision
from omni.modules.families.loading.peft_folder import PeftFolder, find_adapter
from omni.modules.settings.lora import LoRASettings

log = logging.getLogger(__name__)

BASE_MODEL = "base_model"  # a checkpoint's key. Those of the first release lack it.
ADAPTER = "adapter"  # the key of an identity, if the run began from a peft folder
UNCONFIRMED = "The run is of the first release, so Omni cannot confirm that %s is the model from which it began."
_BUILT_IN = "builtin:"

_SETTINGS_FILES = ("config.json", "chat_template.*", "tokenizer*.json", "*processor_config.json")

Identity = Mapping[str, Any]  # `name`, `fingerprint`, `commit`, and under `files` a hash of each settings file


def identify(name: str, path: str, ranks: Ranks = ALONE) -> Identity:
    """The identity of a model whose weights are on this machine. All `ranks` must ask, and each reads its share.

    If `name` is a peft folder, `path` is its base model.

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
    identity = {"name": name, "fingerprint": fingerprint, "commit": commit, "files": files}
    adapter = find_adapter(name)
    return identity if adapter is None else identity | {ADAPTER: _identify_adapter(adapter)}


def check_same_model(stored: Identity | None, found: Identity, warn: Callable[[str], None] = log.warning) -> None:
    """Refuse weights other than those from which a checkpoint was trained, and warn of other settings."""
    if stored is None:
        return
    if stored["name"] == found["name"] and found["name"].startswith(_BUILT_IN):
        return  # each machine builds it for itself, and may round otherwise
    commit = f" at commit {stored['commit']}" if stored["commit"] else ""
    began_from = stored.get(ADAPTER) or {}
    require(
        began_from.get("fingerprint") == (found.get(ADAPTER) or {}).get("fingerprint"),
        f"The checkpoint is of another model: its run began from {stored['name']}, and {found['name']} does not hold "
        "the same adapter as that did. Give a copy of it as --model.name_or_path, or start a run in a new folder.",
    )
    require(
        not began_from or stored["fingerprint"] == found["fingerprint"],
        f"The checkpoint is of another model: the base model of {found['name']} does not hold the weights that "
        f"{began_from.get('base')}{commit} held when the run began. Name those in the adapter's adapter_config.json, "
        "as base_model_name_or_path and revision.",
    )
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
    if stored is None or not is_on_hub(name):
        return name
    try:
        adapter = find_adapter(name) if stored.get(ADAPTER) else None
        commit = stored[ADAPTER]["commit"] if adapter else stored["commit"]
        found = adapter.at_commit(commit) if adapter else at_revision(name, commit)
    except OmniError:  # the fingerprint decides whether today's weights will do
        return name
    if found != name:
        log.info("%s has changed on the hub. The run keeps commit %s, with which it began.", name, commit)
    return found


def hub_origin(folder: Path) -> tuple[str, str] | None:
    """The repository and the commit of a folder in the hub's cache. None for any other folder."""
    repository = folder.parent.parent.name
    if folder.parent.name != "snapshots" or not repository.startswith("models--"):
        return None
    return repository.removeprefix("models--").replace("--", "/"), folder.name


def _identify_adapter(adapter: PeftFolder) -> Identity:
    """The fingerprint covers its values and its scale, and not the place of its base model."""
    entries = [f"{name} {checksum(first)} {checksum(second)}" for name, (first, second) in adapter.factors.items()]
    scale = adapter.settings(LoRASettings()).alpha
    fingerprint = xxhash.xxh3_128_hexdigest("\n".join([*sorted(entries), str(scale)]).encode())
    _, commit = hub_origin(adapter.folder) or (None, None)
    return {"base": adapter.base, "fingerprint": fingerprint, "commit": commit}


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
