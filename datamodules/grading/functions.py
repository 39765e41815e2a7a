"""A function or class as a reward: a built-in one, or the user's own."""

import copy
import inspect
import os
import pickle
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import cloudpickle  # type: ignore[import-untyped]

from omni.datamodules import rewards
from omni.datamodules.grading.calling import Outcome, build, call, describe, resolve
from omni.datamodules.grading.grader import CONTEXT, SLOW_SECONDS, Task, check_options
from omni.datamodules.grading.pool import Pool, StartError
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.rewards.catalog import MATHS
from omni.modules.errors import OmniError, require

_MATHS_SECONDS = 10.0


class FunctionGrader:
    def __init__(self, part: RewardSettings) -> None:
        self._part, self._name = part, _absolute(part.name)
        found = _find(self._name)
        self._context = _check_signature(part, found)
        self._timeout = part.timeout or (_MATHS_SECONDS if part.name in MATHS else SLOW_SECONDS)
        can_hang = part.name in MATHS or part.name not in rewards.__all__ or part.timeout is not None
        usual = min(max((os.cpu_count() or 1) // 2, 1), 4) if can_hang else 0
        self._workers = usual if part.workers is None else part.workers
        if self._workers:
            self._recipe = (_builder(part, self._name, found), found.__module__)

    def grade(self, task: Task, responses: Sequence[str]) -> list[Outcome]:
        extras = {name: getattr(task, name) for name in self._context}
        if not self._workers:
            return [call(self._function, response, task.answer, copy.deepcopy(extras)) for response in responses]
        calls = [(response, task.answer, extras) for response in responses]
        try:
            return _pool(*self._recipe, os.getpid()).map(calls, self._workers, self._timeout)
        except StartError as error:
            raise OmniError(f"data.rewards: `{self._part.name}` cannot start in a worker: it {error}.") from error

    @cached_property
    def _function(self) -> Callable[..., Any]:
        try:
            return build(self._name, self._part.options)
        except Exception as error:
            raise OmniError(f"data.rewards: `{self._part.name}` cannot start: it raised {describe(error)}.") from error


@lru_cache(maxsize=32)
def _pool(builder: bytes, module: str, process: int) -> Pool:
    """Data sets with the same reward share workers; another version of its file, or a forked process, does not."""
    return Pool(builder)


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
        f"data.rewards: `{name}` is neither a built-in reward ({', '.join(rewards.__all__)}, gym, reward_model) nor "
        "a function or class of yours, written as `path/to/file.py:name` or `module.name`.",
    )
    return found


def _check_signature(part: RewardSettings, found: Any) -> list[str]:
    """Returns the parts of the task that it asks for."""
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
    """A worker imports the reward by name, but what a notebook or the main script defines travels by value."""
    try:
        return cloudpickle.dumps(partial(build, found if name.startswith("__main__") else name, part.options))
    except (pickle.PicklingError, TypeError) as error:
        raise OmniError(
            f"data.rewards: `{part.name}` cannot be sent to a worker process ({error}). Put it in a file of its own, "
            "or set its `workers` to 0."
        ) from error
