"""Finding, building and calling a reward function, alike in the trainer and in a worker."""

import hashlib
import inspect
import pkgutil
import sys
import traceback
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from omni import datamodules
from omni.datamodules.grading.names import CallableName
from omni.datamodules.grading.results import Outcome, Unavailable, as_outcome, failure
from omni.datamodules.rewards.catalog import BUILT_IN, MATHS
from omni.datamodules.rewards.maths import same_math

Call = tuple[tuple[Any, ...], Mapping[str, Any]]  # the arguments by position, and those by keyword

_LIBRARY_CODE = (*datamodules.__path__, str(Path(pkgutil.__file__).parent), "<frozen")
# What asyncio and aiohttp say of an object that was first used on another event loop.
_OF_ANOTHER_LOOP = ("different event loop", "different loop", "Event loop is closed", "should be used inside a task")


def resolve(name: str) -> Any:
    """What a built-in reward's name, `file.py:name`, `module.name` or a callable's name stands for."""
    if isinstance(name, CallableName):
        return name.function
    if name in BUILT_IN:
        return BUILT_IN[name].function
    file, _, attribute = name.rpartition(":")
    return getattr(_import_file(Path(file)), attribute) if file.endswith(".py") else pkgutil.resolve_name(name)


def build(target: Any, options: Mapping[str, Any], is_factory: bool = False) -> Callable[..., Any]:
    """The reward, ready to be called. `target` is a name, or what it resolves to.

    Whatever is slow only once happens here, outside the time limit.
    """
    if isinstance(target, str) and target in MATHS:
        same_math("\\frac{1}{2}", "0.5")
    found: Any = resolve(target) if isinstance(target, str) else target
    return found(**options) if is_factory or isinstance(found, type) else partial(found, **options)


def begin(function: Callable[..., Any], arguments: Call) -> Outcome | Awaitable[Any]:
    """Calls the reward. That of an `async` one still has to be `awaited`."""
    positional, keywords = arguments
    try:
        result = function(*positional, **keywords)
    except Unavailable as error:
        return failure(str(error))
    except (Exception, SystemExit) as error:  # the run counts and reports these
        return failure(f"raised {describe(error)}")
    return result if inspect.isawaitable(result) else as_outcome(result)


def call(function: Callable[..., Any], arguments: Call) -> Outcome:
    """Calls the reward, and waits for it."""
    begun = begin(function, arguments)
    if not inspect.isawaitable(begun):
        return begun
    from omni.datamodules.grading import loop  # asyncio would double a worker's start-up

    return loop.foreground().run(awaited(begun))


async def awaited(begun: Outcome | Awaitable[Any]) -> Outcome:
    """What a call of an `async` reward comes to."""
    import asyncio

    try:
        return as_outcome(await begun) if inspect.isawaitable(begun) else begun
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        if (task := asyncio.current_task()) and task.cancelling() and isinstance(error, asyncio.CancelledError):
            raise  # this call is being cancelled, and not merely a task that the reward has awaited
        return failure(f"raised {describe(error)}{_remedy(error)}")


def _remedy(error: BaseException) -> str:
    told = "".join(traceback.format_exception(error, limit=0))  # with its causes, since a client may wrap the error
    if not any(sign in told for sign in _OF_ANOTHER_LOOP):
        return ""
    return (
        ". It uses a semaphore, lock or client that belongs to another event loop, such as that of a notebook's cell. "
        "Create that object again before training, and do not use it in between"
    )


def describe(error: BaseException) -> str:
    """The error and the last line that it passed in the user's file, since no traceback is shown."""
    stack = traceback.extract_tb(error.__traceback__)
    frames = [frame for frame in stack if not frame.filename.startswith(_LIBRARY_CODE)]
    lines = [frame.lineno for frame in frames if frame.filename == frames[0].filename]
    place = f" ({frames[0].filename} line {lines[-1]})" if frames else ""
    return f"{type(error).__name__}: {error!s:.500}{place}"


def _import_file(path: Path) -> ModuleType:
    """The module is named after its content: it shadows no module, and an edit in a notebook takes effect."""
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
