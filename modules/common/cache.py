"""Folders that Omni builds once and keeps in the user's cache."""

import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

from omni.modules.common.files import writes_to


def cached_folder(name: str, build: Callable[[Path], object]) -> Path:
    """The cache's folder of that name. If there is none yet, `build` creates it at the path that it is given."""
    root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "omni"
    folder = root / name
    with writes_to(folder):
        root.mkdir(parents=True, exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not folder.is_dir():
                with tempfile.TemporaryDirectory(dir=root) as scratch:
                    build(Path(scratch) / name)
                    (Path(scratch) / name).rename(folder)
    return folder
