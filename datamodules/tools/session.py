"""One rollout's tools. Limits, order and failures are the same here for every provider."""

import asyncio
import logging
import math
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, TypeVar

from omni.datamodules.grading import loop
from omni.datamodules.grading.calling import describe
from omni.datamodules.tools.clock import Overdue, limited
from omni.datamodules.tools.provider import Connection, Provider, Result, Schema, ToolError
from omni.datamodules.tools.schemas import checked_arguments
from omni.datamodules.tools.settings import ToolLimits
from omni.datamodules.tools.threads import Raised
from omni.modules.errors import OmniError
from omni.modules.types.episodes import Episode, Feedback, Pending
from omni.modules.types.prompts import MediaPart, Message, Prompt, Score, ToolCall

log = logging.getLogger(__name__)

Value = TypeVar("Value")
Tools = Mapping[str, tuple[Provider, Schema]]  # by name

_NAME_CHARACTERS = 80  # of a name that the model has made up
_failed_to_close: set[str] = set()


@dataclass(frozen=True)
class _Outcome:
    """What came of one call, move or reset."""

    result: Result = field(default_factory=Result)
    is_mistake: bool = False
    fault: str | None = None
    timed_out: bool = False


class ToolSession:
    """A `Session` over one connection to each provider. Its work runs on the background event loop."""

    def __init__(
        self, providers: Sequence[Provider], tools: Tools, limits: ToolLimits, prompt: Prompt, seed: int
    ) -> None:
        self._providers = providers
        self._tools = tools
        self._limits = limits
        self._prompt = prompt
        self._seed = seed
        self._connections: dict[Provider, Connection] = {}
        self._media = 0  # in the results so far
        self._work: set[asyncio.Task[Any]] = set()
        self._closed: Pending[None] | None = None

    @property
    def environment(self) -> Any:
        """This rollout's instance of the user's environment class, or None."""
        return next((each.environment for each in self._connections.values() if each.environment is not None), None)

    def reset(self) -> Pending[Feedback]:
        return self._start(self._reset)

    def step(self, text: str, reply: Message, is_last: bool) -> Pending[Feedback]:
        is_game = any(provider.is_game for provider in self._providers)
        if not reply.calls or (is_game and not self._tools):
            return self._start(partial(self._move, text))
        return Feedback if is_last else self._start(partial(self._answer, reply.calls))

    def finish(self, episode: Episode) -> Pending[Score | None]:
        return self._start(partial(self._verdict, episode))

    def close(self) -> Pending[None]:
        self._closed = self._closed or loop.background().submit(self._close()).result
        return self._closed

    def _start(self, work: Callable[[], Coroutine[Any, Any, Value]]) -> Pending[Value]:
        async def noted() -> Value:
            task: Any = asyncio.current_task()
            self._work.add(task)
            try:
                return await work()
            finally:
                self._work.remove(task)

        return loop.background().submit(noted()).result

    async def _reset(self) -> Feedback:
        async def begin(provider: Provider) -> Result:
            self._connections[provider] = provider.connect(self._prompt, self._seed)
            return await self._connections[provider].reset()

        outcomes = []
        for provider in self._providers:
            try:
                outcomes.append(_Outcome(await self._limited(partial(begin, provider))))
            except Exception as error:
                return _feedback([_fault(f"the reset of `{provider.name}`", error)])
        parts = tuple(part for outcome in outcomes for part in outcome.result.parts if part != "")
        return _feedback(outcomes, [Message("user", parts)] if parts else [])

    async def _move(self, text: str) -> Feedback:
        for provider, connection in self._connections.items():
            if type(connection).move is Connection.move:
                continue
            mistakes = 0
            try:
                result = await self._limited(partial(connection.move, text))
            except ToolError as error:
                result = replace(_mistake(str(error)).result, reward=0.0)  # so that such a game has a score
                mistakes = 1
            except Exception as error:
                return _feedback([_fault(f"the step of `{provider.name}`", error)])
            if result is not None:
                outcome = self._shortened(_Outcome(result))
                feedback = _feedback([outcome], [Message("user", outcome.result.parts)])
                return replace(feedback, calls=1, mistakes=mistakes)
        return Feedback()

    async def _answer(self, calls: Sequence[ToolCall]) -> Feedback:
        orders = {provider: asyncio.Lock() for provider, each in self._connections.items() if each.is_ordered}
        ended: set[Provider] = set()

        async def answer(number: int, call: ToolCall) -> _Outcome:
            try:
                provider, arguments = self._checked(number, call)
            except ToolError as error:
                return _mistake(str(error))
            except Exception as error:
                return _fault(f"checking a call of `{call.name}`", error)
            async with orders.get(provider, AsyncExitStack()):
                if provider in ended:
                    return _Outcome()
                outcome = await self._call(self._connections[provider], call.name, arguments)
                if outcome.fault or outcome.result.is_done:
                    ended.add(provider)
                return outcome

        answered = await asyncio.gather(*(answer(number, call) for number, call in enumerate(calls, 1)))
        outcomes = [self._shortened(outcome) for outcome in answered]
        feedback = _feedback(outcomes, [Message("tool", outcome.result.parts) for outcome in outcomes])
        return replace(feedback, calls=len(calls), mistakes=sum(outcome.is_mistake for outcome in outcomes))

    def _checked(self, number: int, call: ToolCall) -> tuple[Provider, dict[str, Any]]:
        """Who runs a turn's call of this number, and with what. A `ToolError` says why nobody does."""
        limits = [self._limits.calls_per_turn, *(each.calls_per_turn for each in self._connections.values())]
        if number > (most := min(filter(None, limits))):
            raise ToolError(f"This call was not run. A turn may make at most {most}.")
        if call.fault is not None:
            raise ToolError(call.fault)
        if call.name not in self._tools:
            known = ", ".join(self._tools) or "none"
            raise ToolError(f"There is no tool `{call.name[:_NAME_CHARACTERS]}`. The tools are: {known}.")
        provider, schema = self._tools[call.name]
        return provider, checked_arguments(schema, call.arguments)

    async def _call(self, connection: Connection, name: str, arguments: Mapping[str, Any]) -> _Outcome:
        try:
            return _Outcome(await self._limited(partial(connection.call, name, arguments)))
        except ToolError as error:
            return _mistake(str(error))
        except Exception as error:
            if isinstance(error, Overdue) and self._limits.on_timeout == "show":
                return _mistake(f"`{name}` {error}.")
            if isinstance(error, Raised) and isinstance(error.error, Exception) and self._limits.on_error == "show":
                return _mistake(f"{type(error.error).__name__}: {error.error}")
            return _fault(f"the tool `{name}`", error)

    async def _verdict(self, episode: Episode) -> Score | None:
        for provider, connection in self._connections.items():
            if type(connection).verdict is Connection.verdict:
                continue
            what = f"the reward of `{provider.name}`"
            try:
                score = await self._limited(partial(connection.verdict, episode))
            except Exception as error:
                return Score(0, error=_fault(what, error).fault)
            if score is not None:
                return score if math.isfinite(score.reward) else Score(0, error=f"{what} is {score.reward}")
        return None

    async def _close(self) -> None:
        async def close(provider: Provider, connection: Connection) -> None:
            try:
                await limited(self._limits.timeout, connection.close())
            except Exception as error:
                if provider.name not in _failed_to_close:
                    _failed_to_close.add(provider.name)
                    log.warning("%s. This is said only once.", _fault(f"Closing `{provider.name}`", error).fault)

        for task in self._work:
            task.cancel()
        await asyncio.gather(*self._work, return_exceptions=True)
        await asyncio.gather(*(close(provider, connection) for provider, connection in self._connections.items()))

    async def _limited(self, work: Callable[[], Coroutine[Any, Any, Value]]) -> Value:
        async with _places(self._limits.calls_at_once, asyncio.get_running_loop()):
            return await limited(self._limits.timeout, work())

    def _shortened(self, outcome: _Outcome) -> _Outcome:
        """The outcome within the limits on text and media, with a note on what is left out."""
        limits = self._limits
        room = limits.result_characters
        parts: list[str | MediaPart] = []
        has_all_media = True
        for part in outcome.result.parts:
            if isinstance(part, str):
                parts += [part[:room].encode(errors="replace").decode()] if room > 0 else []
                room -= len(part)
            elif self._media < limits.media_per_episode:
                parts.append(part)
                self._media += 1
            else:
                has_all_media = False
        if room < 0:
            parts.append(f"\n[{-room} more characters are left out.]")
        if not has_all_media:
            parts.append(f"[Media are left out. An episode may fetch at most {limits.media_per_episode}.]")
        result = replace(outcome.result, parts=tuple(parts) or ("",))
        return replace(outcome, result=result, is_mistake=outcome.is_mistake or not has_all_media)


def _mistake(text: str) -> _Outcome:
    return _Outcome(Result((f"Error: {text}",)), is_mistake=True)


def _fault(what: str, error: Exception) -> _Outcome:
    if isinstance(error, Overdue):
        return _Outcome(fault=f"{what} {error}", timed_out=True)
    if isinstance(error, OmniError):
        return _Outcome(fault=f"{what} failed: {error}")
    return _Outcome(fault=f"{what} raised {describe(error.error if isinstance(error, Raised) else error)}")


def _feedback(outcomes: Sequence[_Outcome], messages: Sequence[Message] = ()) -> Feedback:
    if failed := next((outcome for outcome in outcomes if outcome.fault), None):
        return Feedback(fault=failed.fault, timed_out=failed.timed_out)
    rewards = [outcome.result.reward for outcome in outcomes if outcome.result.reward is not None]
    if not math.isfinite(sum(rewards)):
        return Feedback(fault=f"the environment gave the reward {sum(rewards)}, which is not a finite number")
    is_done = any(outcome.result.is_done for outcome in outcomes)
    return Feedback(tuple(messages), is_done, sum(rewards) if rewards else None)


@cache
def _places(at_once: int, event_loop: asyncio.AbstractEventLoop) -> asyncio.Semaphore:
    """All data sets share the limit. A semaphore serves one loop only."""
    return asyncio.Semaphore(at_once)
