"""A Python function as a tool, in TRL's convention: typed, with a docstring in Google's style, plain or `async`."""

import inspect
import logging
import re
import traceback
from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from numbers import Real
from typing import Any

from omni.datamodules.grading.calling import describe
from omni.datamodules.tools import threads
from omni.datamodules.tools.provider import Connection, Provider, Result, Schema, ToolError
from omni.datamodules.tools.results import parts_of
from omni.datamodules.tools.schemas import function_schema, parameters, prompt_parameters
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import MediaPart, Prompt

log = logging.getLogger(__name__)

_REFUSALS = (ToolError, ValueError, ArithmeticError)
_NO_SIGNALS = "only works in main thread"  # a `ValueError` of `signal`, for which the model is not to blame

_said: set[object] = set()


class FunctionTool(Provider):
    """Offers one function. Its `options`, and the keywords of a partial, are bound and hidden from the model.

    So are all keyword-only parameters of a function that `is_built_in`.
    """

    def __init__(
        self, function: Callable[..., Any], options: Mapping[str, Any] = {}, is_built_in: bool = False
    ) -> None:
        self.name = _name_of(function)
        require(
            re.fullmatch(r"[\w.-]+", self.name),
            f"data.tools: the model cannot call a function named {self.name}. Define it with `def`.",
        )
        found = parameters(function)
        self._prompt_names = prompt_parameters(function)
        own = [name for name, each in found.items() if is_built_in and each.kind is each.KEYWORD_ONLY]
        known = [name for name in (own if is_built_in else found) if name not in self._prompt_names]
        takes_any = any(each.kind is each.VAR_KEYWORD for each in found.values())
        for key in options:
            require(
                key in known or takes_any,
                f"data.tools: `{self.name}` has no option `{key}`. Its options are: {', '.join(known) or 'none'}.",
            )
        bound = function.keywords if isinstance(function, partial) else {}
        try:
            self._schema = function_schema(function, self.name, {*own, *options, *bound, *self._prompt_names})
        except OmniError as error:
            raise OmniError(f"data.tools: the function `{self.name}` {error}") from error
        self._function = function
        self._options = options
        self._is_built_in = is_built_in

    def schemas(self, offered: Sequence[Schema]) -> list[Schema]:
        return [self._schema]

    def reads(self, columns: Collection[str]) -> bool:
        return bool(self._prompt_names) and not self._is_built_in

    def connect(self, prompt: Prompt, seed: int) -> Connection:
        return _Calls(self._function, {**self._options, **dict.fromkeys(self._prompt_names, prompt)})


class _Calls(Connection):
    is_ordered = False

    def __init__(self, function: Callable[..., Any], given: Mapping[str, Any]) -> None:
        self._function = function
        self._given = given

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        return await as_result(name, await refusing(name, self._value(arguments)))

    async def _value(self, arguments: Mapping[str, Any]) -> Any:
        # In a list, so that the thread hands on what an `async` function returns, and does not await it.
        [value] = await threads.in_new_thread(lambda: [invoke(self._function, {**arguments, **self._given})])
        return await threads.on_shared_loop(value) if inspect.isawaitable(value) else value


def invoke(function: Callable[..., Any], arguments: Mapping[str, Any]) -> Any:
    """Call a function with arguments by name, also where it takes them by position only."""
    rest = dict(arguments)
    first = [
        rest.pop(name, each.default) for name, each in parameters(function).items() if each.kind is each.POSITIONAL_ONLY
    ]
    return function(*first, **rest)


async def refusing(name: str, call: Awaitable[Any]) -> Any:
    """The result of the user's function of this name. What it raises to refuse a call becomes a `ToolError`."""
    try:
        return await call
    except threads.Raised as raised:
        error = raised.error
        if not isinstance(error, _REFUSALS) or _NO_SIGNALS in str(error):
            raise
        if not isinstance(error, ToolError):  # it may as well be a bug
            *_, (frame, line) = traceback.walk_tb(error.__traceback__)
            _say_once(
                (name, frame.f_code.co_filename, line),
                f"`{name}` raised {describe(error)}. The model reads that as its own mistake. If it is one, raise "
                "omni.datamodules.ToolError, which is not reported.",
            )
        raise ToolError(str(error) or type(error).__name__) from error


async def as_result(name: str, value: Any) -> Result:
    """What a tool has returned. Of verl's (text, reward, metrics), the model reads only the text."""
    if type(value) is tuple and len(value) == 3:
        text, reward, metrics = value
        if (isinstance(text, str) or hasattr(text, "text")) and isinstance(reward, Real) and isinstance(metrics, dict):
            _say_once(
                name,
                f"`{name}` returns (text, reward, metrics), as in verl. The model reads only the text. The reward "
                'counts only where a reward reads it, as from `extra_info["tool_rewards"]`.',
            )
            return Result(await as_parts(text), float(reward))
    return Result(await as_parts(value))


async def as_parts(value: Any) -> tuple[str | MediaPart, ...]:
    """What the model is to read of a value. Media may have to be read or converted, so that is done in a thread."""
    if isinstance(value, str):
        return parts_of(value)
    try:
        return tuple(await threads.in_new_thread(partial(parts_of, value)))
    except threads.Raised as raised:  # never the model's mistake
        raise OmniError(f"its result cannot be shown to the model: {raised.error}") from raised.error


def _say_once(key: object, text: str) -> None:
    if key not in _said:
        _said.add(key)
        log.warning("%s This is said only once.", text)


def _name_of(function: Any) -> str:
    while isinstance(function, partial) and not hasattr(function, "__name__"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__))
