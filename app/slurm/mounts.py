"""The folders of the host that a job's container must see."""

import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from omni.app.slurm.cluster import Cluster
from omni.modules.errors import require

CACHE_VARIABLES = (
    "HF_HOME",
    "HF_HUB_CACHE",
    "HUGGINGFACE_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_MODULES_CACHE",
    "HF_XET_CACHE",
    "XDG_CACHE_HOME",
    "TORCH_HOME",
    "TORCH_EXTENSIONS_DIR",
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "VLLM_CACHE_ROOT",
)
# The host's would hide the image's own programs and libraries.
_SYSTEM_FOLDERS = re.compile(r"/|/(dev|etc|opt|proc|sys|var|usr|usr/local)|(/usr(/local)?)?/(s?bin|lib|lib64)(/.*)?")


def cache_variables(cluster: Cluster) -> dict[str, str]:
    """The cache variables that the job will have. It inherits the submitting shell's, and `HF_HOME` is always set."""
    environment = dict(os.environ) | cluster.environment
    usual_home = Path(environment.get("XDG_CACHE_HOME") or Path.home() / ".cache", "huggingface")
    return {"HF_HOME": str(usual_home)} | {name: environment[name] for name in CACHE_VARIABLES if environment.get(name)}


def cache_folders(cluster: Cluster) -> list[Path]:
    """The cache folders to mount: those that exist here or can be made. Any other is taken for a path of the image."""
    folders = [Path(value).expanduser().absolute() for value in cache_variables(cluster).values()]
    return [folder for folder in folders if _can_be_made(folder) and not _is_mounted_by_user(cluster, folder)]


def local_paths(cluster: Cluster, config_text: str) -> list[Path]:
    """The folder of every value in the configuration, and of every entry of PYTHONPATH, that is a path here."""
    texts = [*_texts(yaml.safe_load(config_text)), *cluster.environment.get("PYTHONPATH", "").split(":")]
    paths = [path for text in texts if (path := _existing_path(text))]
    # A link is followed within the container, so both of its ends are needed.
    return [_needed_folder(end) for path in paths for end in (path, path.resolve())]


def container_mounts(cluster: Cluster, own: Sequence[Path], inputs: Sequence[Path]) -> list[str]:
    """The mounts, written as pyxis takes them. Each folder keeps its path, and the cluster file's mounts come last."""
    folders = list(dict.fromkeys(own))
    for folder in sorted({*inputs, *(path.resolve() for path in (*own, *inputs))}):  # parents before their children
        is_covered = any(folder.is_relative_to(other) for other in folders) or _is_mounted_by_user(cluster, folder)
        if not is_covered and not _is_system_folder(folder):
            folders.append(folder)
    for folder in folders:
        require(
            not set(",:") & set(str(folder)),
            f"A container cannot mount {folder}, whose name has a comma or a colon. Rename it.",
        )
    return list(dict.fromkeys([*(f"{folder}:{folder}" for folder in folders), *cluster.mounts]))


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        if isinstance(value, Mapping) and isinstance(value.get("command"), str):  # that starts a server of tools
            with suppress(ValueError):
                yield from shlex.split(value["command"])
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(item)


def _existing_path(text: str) -> Path | None:
    file = text.rpartition(":")[0]  # rewards, tools and processors are written as file.py:name
    written = file if file.endswith(".py") else text
    try:
        path = Path(os.path.normpath(Path(written).expanduser().absolute()))
        return path if written and path.exists() else None
    except (OSError, RuntimeError, ValueError):  # a prompt, say, which is too long for a path
        return None


def _needed_folder(path: Path) -> Path:
    """The folder to mount for a path.

    Rows find their media beside the data file, and a snapshot in the hub's cache is all links into that cache.
    """
    for parent in path.parents:
        if parent.name == "snapshots" and parent.parent.name.startswith(("models--", "datasets--")):
            return parent.parent.parent
    return path if path.is_dir() or _is_system_folder(path.parent) else path.parent


def _is_system_folder(path: Path) -> bool:
    return bool(_SYSTEM_FOLDERS.fullmatch(str(path)))


def _is_mounted_by_user(cluster: Cluster, folder: Path) -> bool:
    targets = [mount.split(":")[:2][-1] for mount in cluster.mounts]  # SOURCE, or SOURCE:TARGET with optional :FLAGS
    return any(folder.is_relative_to(target) for target in targets)


def _can_be_made(folder: Path) -> bool:
    existing = next(path for path in (folder, *folder.parents) if os.path.exists(path))  # noqa: PTH110 (it never raises)
    return existing == folder or (os.access(existing, os.W_OK) and not _is_system_folder(existing))
