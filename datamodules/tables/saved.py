"""The files of a folder that `save_to_disk` of `datasets` has written."""

import json
from pathlib import PurePosixPath
from typing import Any

from omni.datamodules.tables.repositories import Folder
from omni.modules.errors import OmniError, require

STATE = "state.json"
SPLIT_LIST = "dataset_dict.json"


def saved_splits(folder: Folder, directory: PurePosixPath) -> dict[str, list[PurePosixPath]]:
    """The shards of each split of a `DatasetDict`, or those of a `Dataset`. Empty if the folder holds neither.

    The folder's own lists decide, since other Arrow files may lie there: caches of `map`, or an earlier save's shards.
    """
    try:
        if listing := _read(folder, directory / SPLIT_LIST):
            return {split: _shards(folder, directory / split) for split in listing["splits"]}
        if (state := _read(folder, directory / STATE)) and "_data_files" in state:
            return {state.get("_split") or "unnamed": _shards(folder, directory)}
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise OmniError(
            f"{folder} is not as `save_to_disk` writes a folder ({error!r}). Save it again, or give a data file."
        ) from error
    return {}


def _shards(folder: Folder, directory: PurePosixPath) -> list[PurePosixPath]:
    """A split that was not copied along has none."""
    state = _read(folder, directory / STATE)
    names = [directory / entry["filename"] for entry in state["_data_files"]] if state else []
    missing = sorted(str(name) for name in names if not folder.has(name))
    require(not missing, f"{folder} lacks {', '.join(missing[:3])}. Copy the whole folder, or save it again.")
    return names


def _read(folder: Folder, name: PurePosixPath) -> Any:
    if not folder.has(name):
        return None
    folder.fetch([name], beside=lambda _: False)
    return json.loads((folder.root / name).read_bytes())
