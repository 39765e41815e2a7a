"""Finds a class of the user's that an option names."""

import pkgutil
import runpy
from pathlib import Path
from typing import Any


def import_class(class_path: str) -> Any:
    """What `package.module.Class` or `file.py:Class` stands for. None if the file defines no such name.

    This runs the user's code, which may raise anything.
    """
    file, _, name = class_path.rpartition(":")
    if file.endswith(".py"):
        return runpy.run_path(str(Path(file).expanduser())).get(name)
    return pkgutil.resolve_name(class_path)
