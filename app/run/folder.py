"""The run folder: its lock, its saved configuration, and whether a run continues in it."""

import logging
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import yaml

from omni.app.options.precision import canonical
from omni.modules.errors import OmniError, require

log = logging.getLogger(__name__)

Settings = dict[str, Any]  # by dotted key, such as `model.rollout.group_size`

# A run with another of these is another run, not a continuation.
_IDENTITY_KEYS = (
    "method",
    "model.name_or_path",
    *(f"model.policy.{name}" for name in ("train_vision", "train_audio", "freeze_router")),
    *(f"model.lora.{name}" for name in ("rank", "alpha", "targets")),
)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create the folder, and keep other runs out of it."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise OmniError(
            f"Another run is using {folder}. Stop it, or set another trainer.default_root_dir. If none is running, a "
            f"killed one has left its lock behind: remove {lock.lock_file}."
        ) from error
    except OSError as error:
        raise OmniError(f"Cannot write to {folder} ({error}). Set another trainer.default_root_dir.") from error
    try:
        yield
    finally:
        lock.release()


def check_continuation(folder: Path, config_text: str) -> None:
    """Report how this command differs from the one whose checkpoint it resumes."""
    path = folder / "config.yaml"
    if not path.exists():
        return
    before = flatten(path.read_text(encoding="utf-8"))
    now = flatten(config_text)
    if canonical(before.get("trainer.precision")) == canonical(now["trainer.precision"]):
        del now["trainer.precision"]
    changes = {key: f"{key}: {before[key]} -> {now[key]}" for key in now if key in before and before[key] != now[key]}
    for key in _IDENTITY_KEYS:
        require(
            key not in changes,
            f"{folder} holds a run of another model ({changes.get(key)}). Set another trainer.default_root_dir.",
        )
    if changes:
        log.warning("The configuration has changed since the last start:\n  %s", "\n  ".join(changes.values()))


def save_config(folder: Path, config_text: str) -> None:
    """`config.yaml` is the latest; those it replaced stay as `config.1.yaml`, `config.2.yaml` and so on."""
    path = folder / "config.yaml"
    if path.exists():
        if path.read_text(encoding="utf-8") == config_text:
            return
        number = 1
        while (earlier := folder / f"config.{number}.yaml").exists():
            number += 1
        shutil.copyfile(path, earlier)
    # Other ranks read it meanwhile, so it is never missing or half written.
    partial = path.with_suffix(".partial")
    partial.write_text(config_text, encoding="utf-8")
    partial.replace(path)


def first_config(folder: Path) -> Path:
    """That with which the run began."""
    replaced = folder / "config.1.yaml"
    return replaced if replaced.exists() else folder / "config.yaml"


def flatten(config_text: str) -> Settings:
    """Default folders are named after the result, so its shape must stay as it is."""

    def items(prefix: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        # Below a data set's key, or an option's, a mapping is one value.
        if isinstance(value, Mapping) and depth < (2 if prefix.startswith("data") else 3):
            for name, inner in value.items():
                yield from items(f"{prefix}.{name}".lstrip("."), inner, depth + 1)
        else:
            yield prefix, value

    return dict(items("", yaml.safe_load(config_text), 0))
