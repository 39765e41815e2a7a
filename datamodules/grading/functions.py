"""A function or class as a reward: a built-in one, or the user's own."""

import copy
import inspect
import os
import pickle
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from omni.datamodules.grading import loop
from omni.datamodules.grading.calling import Call, awaited, build, call, describe, resolve
from omni.datamodules.grading.concurrency import ConcurrentGrader
from omni.datamodules.grading.grader import CONTEXT, SLOW_SECONDS, PendingScores, Task, check_options
from omni.datamodules.grading.pool import USUAL_WORKERS, Pool, StartError
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.rewards.catalog import BUILT_IN, MATHS
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Score

_MATHS_SECONDS = 10.0
_ASYNC_CALLS_AT_ONCE = 32


class FunctionGrader(ConcurrentGrader):
    """Calls a reward function where its settings and its kind say:

                 with workers                        with `workers: 0`
    plain        one call at a time in each worker   one call after another, in the thread that waits
    `async`      together, on one worker's loop      together, in the thread that waits
    """

    def __init__(self, part: RewardSettings) -> None:
        self._part = part
        self._name = _absolute(part.name)
        found = _find(self._name)
        self._context = _check_signature(part, found)
        self.reads_row = "row" in self._context and part.name not in BUILT_IN
        self._is_async = inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(found.__call__)
        self._timeout = part.timeout or (_MATHS_SECONDS if part.name in MATHS else SLOW_SECONDS)
        can_hang = part.name in MATHS or part.name not in BUILT_IN or part.timeout is not None
        uses_workers = can_hang if part.workers is None else part.workers > 0
        self._builder = _builder(part, self._name, found) if uses_workers else None
        self._module = getattr(found, "__module__", "")
        super().__init__(part, part.workers or (_ASYNC_CALLS_AT_ONCE if self._is_async else USUAL_WORKERS))

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        if self._builder is None:
            function = self._function  # built now, so that a failure to start is not taken for a failed call
            if not self._is_async:
                return lambda: [call(function, self._call_for(task, response)) for response in responses]
        return super().start(task, responses, cleanup)

    def event_loop(self) -> loop.Loop:
        return loop.foreground() if self._builder is None else loop.background()

    async def grade(self, task: Task, response: str) -> Score:
        arguments = self._call_for(task, response)
        if self._builder is None:
            return await awaited(self._function(response, task.answer, **arguments[2]))
        pool = _pool(self._builder, self._module, self._at_once if self._is_async else 1, os.getpid())
        try:
            return await pool.call(arguments, self._timeout)
        except StartError as error:
            raise OmniError(f"data.rewards: `{self._part.name}` cannot start in a worker: it {error}.") from error

    def _call_for(self, task: Task, response: str) -> Call:
        """A user's function gets a copy of the row and the messages, which it may change."""
        if self._name in BUILT_IN:  # they change nothing, and read only this column
            return response, task.answer, {name: {"options": task.row.get("options")} for name in self._context}
        return response, task.answer, {name: copy.deepcopy(getattr(task, name)) for name in self._context}

    @cached_property
    def _function(self) -> Callable[..., Any]:
        try:
            return build(self._name, self._part.options)
        except Exception as error:
            raise OmniError(f"data.rewards: `{self._part.name}` cannot start: it raised {describe(error)}.") from error


@lru_cache(maxsize=32)
def _pool(builder: bytes, module: str, lanes: int, process: int) -> Pool:
    """Data sets with the same reward share workers; another version of its file, or a forked process, does not."""
    return Pool(builder, lanes)


def _absolute(name: str) -> str:
    require(not name.endswith(".py"), f"data.rewards: `{name}` names only a file. Write `{name}:FUNCTION`.")
    file, _, attribute = name.rpartition(":")
    if not file.endswith(".py"):
        return name
    path = Path(file).expanduser().absolute()
    require(path.is_file(), f"data.rewards: there is no file {path}. Relative paths start at the current folder.")
    return f"{path}:{attribute}"


def _find(name: str) -> Any:
    try:
        found = resolve(name)
    except Exception as error:  # importing runs the user's code
        if "." in name or ":" in name:
            raise OmniError(
                f"data.rewards: cannot import `{name}`: {describe(error)}. Give `path/to/file.py:name`, or "
                "`module.name` for a module on PYTHONPATH."
            ) from error
        found = None
    require(
        callable(found),
        f"data.rewards: `{name}` is neither a built-in reward ({', '.join(BUILT_IN)}, gym, reward_model) nor "
        "a function or class of yours, written as `path/to/file.py:name` or `module.name`.",
    )
    return found


def _check_signature(part: RewardSettings, found: Any) -> list[str]:
    """Refuses a reward that cannot be called, and returns the parts of the task that it asks for."""
    is_class = inspect.isclass(found)
    try:
        signature = inspect.signature(partial(found.__call__, None) if is_class else found)
        context = dict.fromkeys(name for name in CONTEXT if name in signature.parameters)
        (signature.bind if is_class else signature.bind_partial)("response", "answer", **context)
        is_callable = not is_class or any("__call__" in vars(base) for base in found.__mro__)
    except (TypeError, ValueError):
        is_callable = False
    require(
        is_callable,
        f"data.rewards: {'the `__call__` method of ' if is_class else ''}`{part.name}` must take `response` and "
        "`answer`, and after those `row` and `messages` if it needs them.",
    )
    if is_class:
        check_options(part, found)
    else:
        require(not context.keys() & part.options.keys(), "data.rewards: `row` and `messages` cannot be options.")
        check_options(part, found, "response", "answer", **context)
    return list(context)


def _builder(part: RewardSettings, name: str, found: Any) -> bytes:
    """What a worker builds the reward from: its name, or, if a notebook or the main script defines it, its code."""
    try:
        return cloudpickle.dumps(partial(build, found if name.startswith("__main__") else name, part.options))
    except (pickle.PicklingError, TypeError) as error:
        raise OmniError(
            f"data.rewards: `{part.name}` cannot be sent to a worker process ({error}). Put it in a file of its own, "
            "or set its `workers` to 0."
        ) from error
