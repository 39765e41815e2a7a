"""A class as an environment, with an instance for each rollout. It is written in one of two ways:

as for TRL   `reset(**row)`, public methods as tools, and perhaps `get_reward()`
as a game    `reset`, and `step(text)`, which gives an observation, a reward and whether the game is over
"""

import asyncio
import inspect
import math
import typing
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from numbers import Integral
from types import MethodType
from typing import Any

import numpy

from omni.datamodules.grading import loop
from omni.datamodules.grading.calling import describe
from omni.datamodules.grading.episodes.rewards import as_verdict
from omni.datamodules.grading.grader import Task
from omni.datamodules.rewards.markup import split_reasoning
from omni.datamodules.tools import threads
from omni.datamodules.tools.clock import Overdue, limited, paused
from omni.datamodules.tools.functions import as_parts, as_result, invoke, refusing
from omni.datamodules.tools.provider import Connection, Provider, Result, Schema
from omni.datamodules.tools.results import is_block
from omni.datamodules.tools.schemas import VARIADIC, function_schema, hint_of, parameters, prompt_parameters
from omni.datamodules.tools.seeding import Starts
from omni.modules.errors import OmniError, require
from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import Prompt, Score

_SUPPLIED = ("seed", "prompt")  # what `reset` can take although no column has that name
_BUSY_SECONDS = 1.0  # for which `close` waits for a method that is still running


class EnvironmentClass(Provider):
    """Offers the instances of a class, or those that a factory makes. A factory is tried here, to see its class."""

    def __init__(self, factory: Callable[..., Any], options: Mapping[str, Any], name: str, seconds: float) -> None:
        self.name = name
        self.starts = Starts()
        self._factory = factory
        self._options = dict(options)
        try:
            inspect.signature(factory).bind(**options)
        except TypeError as error:
            known = ", ".join(parameters(factory)) or "none"
            raise self._error(f"cannot be made from its `options`: {error}. Its options are: {known}.") from error
        kind = factory if isinstance(factory, type) else self._kind_of_instances(seconds)
        methods = {
            name: _method(kind, name) for name, _ in inspect.getmembers(kind, inspect.isfunction) if name[0] != "_"
        }
        if "reset" not in methods:
            raise self._error("has no method `reset`. Add one, or if it is a single tool, give it to data.tools.")
        self._reset = methods.pop("reset")
        self.starts_overlap = inspect.iscoroutinefunction(self._reset)
        self.has_verdict = hasattr(kind, "get_reward")
        get_reward = methods.pop("get_reward", None)
        if self.has_verdict and (get_reward is None or _required(get_reward)):
            raise self._error(
                "must define its reward as `def get_reward(self)`, which is called without arguments. Keep what it "
                "needs on the instance. A reward that reads the response belongs in data.rewards."
            )
        self.has_close = "close" in methods and not _required(methods["close"])
        if self.has_close:
            del methods["close"]
        self.is_game = "step" in methods and self._is_move(methods["step"])
        self.gives_rewards = self.has_verdict or self.is_game
        self._schemas = [] if self.is_game else [self._schema(name, method) for name, method in methods.items()]

    def schemas(self, offered: Sequence[Schema]) -> list[Schema]:
        return self._schemas

    def reads(self, columns: Collection[str]) -> bool:
        return bool(prompt_parameters(self._reset) or self.taken(columns))

    def check_columns(self, columns: Collection[str], dataset: str) -> None:
        supplied = {*columns, *_SUPPLIED, *prompt_parameters(self._reset)}
        if missing := [name for name in _required(self._reset) if name not in supplied]:
            raise self._error(
                f"takes `{missing[0]}` in its `reset`, which is not a column of `{dataset}` ({', '.join(columns)}). "
                "Name the parameter after one of those, add the column, or give the parameter a default."
            )

    def connect(self, prompt: Prompt, seed: int) -> Connection:
        return _Instance(self, prompt, seed)

    def make(self) -> Any:
        """A new instance, with its own copies of the lists and dicts among the options."""
        return self._factory(**_copied(self._options))

    def reset_arguments(self, prompt: Prompt, seed: int) -> dict[str, Any]:
        """The row's columns, as far as `reset` takes them. Each rollout gets copies, which it may change."""
        task = Task.of(prompt)
        row = {"prompt": task.messages} | task.columns
        found = parameters(self._reset)
        arguments = {name: _copied(row[name]) for name in self.taken(row)}
        if prompt.images and _is_embedded(arguments.get("image", "")):  # rows hold no pixels, and TRL gives them
            arguments["image"] = prompt.images[0].load()
        if prompt.images and isinstance(cells := arguments.get("images"), list) and all(map(_is_embedded, cells)):
            arguments["images"] = [image.load() for image in prompt.images]
        if "seed" in found and arguments.get("seed") is None:
            arguments["seed"] = seed
        return arguments | dict.fromkeys(prompt_parameters(self._reset), prompt)

    def taken(self, columns: Collection[str]) -> list[str]:
        """Those of these columns that `reset` takes."""
        found = parameters(self._reset)
        takes_all = any(each.kind is each.VAR_KEYWORD for each in found.values())
        return [name for name in columns if name != "self" and (takes_all or name in found)]

    def _is_move(self, step: Callable[..., Any]) -> bool:
        """Whether `step` is a game's move, and not one more tool."""
        result = hint_of(inspect.signature(step).return_annotation, step)
        origin = typing.get_origin(result) or result
        returns_tuple = isinstance(origin, type) and issubclass(origin, tuple)
        if len(_required(step)) > 1 or not parameters(step) or not (returns_tuple or result is Any):
            return False
        if not returns_tuple and _could_be_tool(step):
            if self.has_verdict:
                return False
            raise self._error(
                "has a `step` that could be a game's move or a tool. Say which by its return type: `-> tuple` for a "
                "move, or such as `-> str` for a tool."
            )
        first = next(iter(parameters(step).values()))
        if hint_of(first.annotation, step) in (int, float, bool):
            raise self._error(
                f"takes `{first}` in its `step`, but a move is the model's text. Take a `str`, and parse it."
            )
        return True

    def _schema(self, name: str, method: Callable[..., Any]) -> Schema:
        try:
            return function_schema(method, name, prompt_parameters(method))
        except OmniError as error:
            raise self._error(
                f"offers each public method as a tool, and `{name}` {error} If it is no tool, rename it to `_{name}`."
            ) from error

    def _kind_of_instances(self, seconds: float) -> type:
        async def look() -> Any:
            worker = threads.Worker()
            try:
                instance = await Starts().run(partial(worker.run, self.make), seed=0)
                with suppress(threads.Raised):  # it may count on `reset`, or have no such method
                    await worker.run(lambda: instance.close())
                return instance
            finally:
                worker.stop()

        try:
            first, second = (loop.background().run(limited(seconds, look())) for _ in range(2))
        except threads.Raised as raised:
            raise self._error(f"cannot start: it raised {describe(raised.error)}.") from raised.error
        except Overdue as error:
            raise self._error(f"{error} in making an instance. Raise data.tool_limits.timeout.") from error
        if first is second and hasattr(first, "reset"):
            raise self._error("returns the same instance each time, but each rollout needs its own. Make a new one.")
        return type(first)

    def _error(self, text: str) -> OmniError:
        return OmniError(f"data.environment: `{self.name}` {text}")


class _Instance(Connection):
    """One rollout's instance. All its code runs on one thread, from the constructor to `close`."""

    def __init__(self, provider: EnvironmentClass, prompt: Prompt, seed: int) -> None:
        self._provider = provider
        self._prompt = prompt
        self._seed = seed
        self._worker: threads.Worker | None = None

    async def reset(self) -> Result:
        async def made(instance: Awaitable[Any]) -> None:
            self.environment = await instance

        def make() -> Any:
            """The instance is kept on its own thread, so that one which comes too late can still be closed."""
            if inspect.isawaitable(instance := self._provider.make()):
                return made(instance)
            self.environment = instance
            return None

        def reset() -> Any:
            return invoke(self.environment.reset, self._provider.reset_arguments(self._prompt, self._seed))

        async def start() -> Any:
            await self._run(make)
            return await self._run(reset)

        self._worker = threads.Worker()
        value = await (start() if self._provider.starts_overlap else self._provider.starts.run(start, self._seed))
        if isinstance(value, tuple) and len(value) == 2 and _is_info(value[1]):
            value = value[0]
        parts = () if value is None else await as_parts(value)
        require(
            any(parts) or any(part for message in self._prompt.messages for part in message.parts),
            "the row has no question, and `reset` returned nothing. Return the task, or name the question's column in "
            "data.columns",
        )
        return Result(parts)

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        method = getattr(self.environment, name)
        given = {**arguments, **dict.fromkeys(prompt_parameters(method), self._prompt)}
        return await as_result(name, await refusing(name, self._run(partial(invoke, method, given))))

    async def move(self, text: str) -> Result | None:
        if not self._provider.is_game:
            return None
        value = await refusing("step", self._run(partial(self.environment.step, split_reasoning(text)[1].strip())))
        require(
            isinstance(value, tuple | list) and 3 <= len(value) <= 5,
            f"`step` returned {value!r:.80}. A game's must return (observation, reward, done), perhaps with `info` "
            "after them, or Gymnasium's five values. A tool needs type hints and a docstring",
        )
        observation, reward = value[:2]
        ends = value[2:4] if len(value) == 5 else value[2:3]
        for flag in ends:
            require(
                isinstance(flag, Integral | numpy.bool_) and flag in (0, 1),
                f"`step` returned {flag!r:.80} where True or False must say whether the game is over. The order is "
                "(observation, reward, done)",
            )
        parts = () if observation is None else await as_parts(observation)
        return Result(parts, _reward_of_move(reward), any(ends))

    async def verdict(self, episode: Episode) -> Score | None:
        value = await self._run(self.environment.get_reward) if self._provider.has_verdict else None
        if value is None:
            return None
        score = as_verdict(value, episode)
        require(score.error is None, f"`get_reward` {score.error}")
        return score

    async def close(self) -> None:
        if self._worker is None:
            return
        try:
            if self._provider.has_close:
                await self._close(self._worker)
        finally:
            self._worker.stop()

    async def _close(self, worker: threads.Worker) -> None:
        def close() -> Any:
            return None if self.environment is None else self.environment.close()

        try:
            with paused():
                await asyncio.wait_for(worker.run(lambda: None), _BUSY_SECONDS)
        except TimeoutError:
            if self.environment is None:  # the constructor may yet return
                worker.submit(close)
            else:  # a method hangs, and closing may be what ends it
                await threads.in_new_thread(close)
        else:
            await worker.run(close)

    async def _run(self, function: Callable[[], Any]) -> Any:
        assert self._worker is not None
        return await self._worker.run(function)


def _method(kind: type, name: str) -> Callable[..., Any]:
    """A method with the signature that it has on an instance. It is only to be looked at."""
    function = getattr(kind, name)
    return function if isinstance(inspect.getattr_static(kind, name), staticmethod) else MethodType(function, kind)


def _required(method: Callable[..., Any]) -> list[str]:
    return [
        each.name for each in parameters(method).values() if each.default is each.empty and each.kind not in VARIADIC
    ]


def _could_be_tool(method: Callable[..., Any]) -> bool:
    try:
        function_schema(method, "step")
    except OmniError:
        return False
    return True


def _is_info(value: Any) -> bool:
    """Whether it is Gymnasium's `info`, and not a content block."""
    return value is None or (isinstance(value, Mapping) and not is_block(value))


def _is_embedded(cell: Any) -> bool:
    return cell is None or (isinstance(cell, dict) and "bytes" in cell)


def _copied(value: Any) -> Any:
    """Plain containers are copied. Any other object, such as a client or a model, stays shared."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return type(value)(map(_copied, value)) if type(value) in (list, tuple, set) else value


def _reward_of_move(reward: Any) -> float | None:
    if reward is None:
        return None
    with suppress(TypeError, ValueError, RuntimeError, OverflowError):
        if not isinstance(reward, str) and math.isfinite(number := float(reward)):
            return number
    raise OmniError(f"`step` gave the reward {reward!r:.80}, which is not a finite number")
