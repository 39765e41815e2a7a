"""Finding, building and calling a reward function, alike in the trainer and in a worker."""

import dataclasses
import hashlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from omni.datamodules import rewards
from omni.datamodules.rewards.catalog import MATHS
from omni.datamodules.rewards.maths import same_math

Outcome = dict[str, Any]  # the fields of a `Score` as plain values, and `stalled` if the grader never answered


def resolve(name: str) -> Any:
    if name in rewards.__all__:
        return getattr(rewards, name)
    file, _, attribute = name.rpartition(":")
    return getattr(_import_file(Path(file)), attribute) if file.endswith(".py") else pkgutil.resolve_name(name)


def build(target: Any, options: Mapping[str, Any]) -> Callable[..., Any]:
    """`target` is a name, or what it resolves to. Whatever is slow only once happens here, outside the time limit."""
    if target in MATHS:
        same_math("\\frac{1}{2}", "0.5")
    found: Any = resolve(target) if isinstance(target, str) else target
    return found(**options) if isinstance(found, type) else partial(found, **options)


def call(function: Callable[..., Any], response: str, answer: str, extras: Mapping[str, Any]) -> Outcome:
    try:
        result = function(response, answer, **extras)
        if inspect.iscoroutine(result):
            import asyncio  # which would double a worker's start-up

            result = asyncio.run(result)
    except (Exception, SystemExit) as error:  # the run counts and reports these
        return {"error": f"raised {describe(error)}"}
    try:
        return _outcome(result)
    except (TypeError, ValueError, KeyError, AttributeError, OverflowError, RuntimeError):
        return {"error": f"returned {result!r:.100}, not a number or a dict with `reward` and `correct`"}


def describe(error: BaseException) -> str:
    """With the last line that it passed in the user's file, since no traceback is shown."""
    ours = (str(Path(__file__).parents[1]), str(Path(pkgutil.__file__).parent), "<frozen")
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(ours)]
    lines = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
    place = f" ({frames[0].filename} line {lines[-1]})" if frames else ""
    return f"{type(error).__name__}: {error!s:.500}{place}"


def _outcome(result: Any) -> Outcome:
    if dataclasses.is_dataclass(result):
        result = vars(result)
    if not isinstance(result, Mapping):
        return {"reward": float(result), "correct": float(result) >= 1}
    if result.get("error"):
        return {"error": f"reported: {result['error']}"}
    correct = result.get("correct")
    return {
        "reward": float(result["reward"]),
        "correct": None if correct is None else bool(correct),
        "parts": {str(name): float(value) for name, value in result.get("parts", {}).items()},
    }


def _import_file(path: Path) -> ModuleType:
    """Named after its content: it shadows no module, and a notebook that edits it gets the new version."""
    name = f"{path.stem}_{hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:  # like a script, it may import its neighbours
        sys.path.append(str(path.parent))
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module
