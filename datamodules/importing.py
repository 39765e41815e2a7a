"""Finding the user's own code by name."""

import importlib.util
import pkgutil
import sys
from pathlib import Path
from typing import Any


def resolve(name: str) -> Any:
    """What `module.name`, `module:name` or `file.py:name` stands for."""
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        return pkgutil.resolve_name(name)
    path = Path(file).expanduser().resolve()
    spec = importlib.util.spec_from_file_location(f"omni_user_{path.stem}", path)
    if spec is None or spec.loader is None:
        raise ImportError(f"{path} is not a Python file")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)  # dataclasses look their module up
    spec.loader.exec_module(module)
    return getattr(module, attribute)
