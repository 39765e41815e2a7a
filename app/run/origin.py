"""Finds the files that a run's configuration names, wherever the run folder is used from. Nothing here imports torch.

`config.yaml` holds paths as they were typed, and `origin.json` the folder in which they were typed.
"""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from omni.app.run import formats
from omni.app.run.folder import RunFolder
from omni.app.run.records import Record, read_records
from omni.modules.common.files import write_whole

Change = Callable[[str], str]  # of one path


def save_origin(folder: RunFolder, typed: str) -> None:
    """Note where this start was made. `typed` is its `trainer.default_root_dir`."""
    record = {"format_version": formats.ORIGIN.version, "working_dir": str(Path.cwd()), "run_folder": typed}
    if record != read_origin(folder):
        write_whole(folder.origin_file, json.dumps(record) + "\n")


def read_origin(folder: RunFolder) -> dict[str, str]:
    """Empty for a run of the first release, and if the file is damaged."""
    records = read_records(folder.origin_file, formats.ORIGIN)[0] if folder.origin_file.is_file() else []
    is_whole = records and all(isinstance(records[0].get(key), str) for key in ("working_dir", "run_folder"))
    return records[0] if is_whole else {}


def as_seen_from_here(folder: RunFolder, config: Record, is_current: bool = True) -> Record:
    """A run's configuration, with paths that lead to the run's files from the current folder.

    A relative path is looked for in the folder that has moved along with the run, then where the run was started, and
    last in the current folder. `trainer.default_root_dir` becomes the folder itself, unless it was edited by hand,
    which shows only in the configuration that `is_current`.
    """
    origin = read_origin(folder)
    trainer = config.get("trainer") or {}
    named = str(trainer.get("default_root_dir"))
    starts = _starting_folders(folder, origin.get("working_dir"), origin.get("run_folder", named))

    def find(path: str) -> str:
        found = next((start / path for start in starts if os.path.exists(start / path)), None)  # noqa: PTH110
        return path if found is None or _is_same(path, found) else os.path.normpath(found)

    config = with_paths(config, find)
    is_edited = is_current and origin.get("run_folder", named) != named
    if not is_edited and not _is_same(named, folder.path):
        config["trainer"] = trainer | {"default_root_dir": str(folder.path)}
    return config


def one_spelling(path: str) -> str:
    """The same text for every path to one file. What is no file, such as a name on the hub, stays as it is."""
    expanded = os.path.expanduser(path)  # noqa: PTH111 (it never raises)
    return os.path.realpath(expanded) if os.path.exists(expanded) else path  # noqa: PTH110


def with_paths(config: Record, change: Change) -> Record:
    """A copy of a configuration, in which `change` has been applied to each value that may be an input's path."""

    def path(value: Any) -> Any:
        return change(value) if isinstance(value, str) and value else value

    def code(value: Any) -> Any:
        file, colon, name = str(value).rpartition(":")
        return f"{change(file)}{colon}{name}" if file.endswith(".py") else value

    def option(value: Any) -> Any:
        """A reward's own option is taken for a path only if it looks like one."""
        return path(value) if isinstance(value, str) and (Path(value).suffix or "/" in value.strip("/")) else value

    def reward(part: Any) -> Any:
        return _changed(part, name=code, options=lambda options: _changed(options, option, name_or_path=path))

    def dataset(entry: Any) -> Any:
        return _changed(path(entry), path=path, processor=code, rewards=_each(reward))

    def datasets(entries: Any) -> Any:
        return _changed(path(entries), dataset)

    def model(section: Any) -> Any:
        return _changed(section, name_or_path=path, policy=lambda policy: _changed(policy, family=code))

    def data(section: Any) -> Any:
        return _changed(section, train=datasets, val=datasets, rewards=_each(reward), media_roots=_each(path))

    return dict(_changed(config, model=model, data=data))


def _changed(mapping: Any, others: Callable[[Any], Any] = lambda value: value, /, **changes: Any) -> Any:
    """A mapping with each value changed by the function under its key, or else by `others`."""
    if not isinstance(mapping, dict):
        return mapping
    return {key: changes.get(key, others)(value) for key, value in mapping.items()}


def _each(change: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda items: list(map(change, items)) if isinstance(items, list) else items


def _starting_folders(folder: RunFolder, working_dir: str | None, typed: str) -> list[Path]:
    """Where the run's relative paths may start. If `runs/m` is now /new/runs/m, the first is /new."""
    way = Path(os.path.relpath(Path(working_dir, typed), working_dir) if working_dir else typed).parts
    now = Path(os.path.abspath(folder.path)).parts  # noqa: PTH100 (`runs` may be a link to another disk)
    length = len(now) - len(way)
    moved = [Path(*now[:length])] if length > 0 and now[length:] == way else []
    return [*moved, *([Path(working_dir)] if working_dir else [])]


def _is_same(typed: str, path: Path) -> bool:
    return one_spelling(typed) == one_spelling(str(path))
