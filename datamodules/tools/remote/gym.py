"""A NeMo Gym resources server as an environment: it seeds a session, runs the row's tools, and verifies the episode."""

import json
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import aiohttp

from omni.datamodules.grading.concurrency import Stalled
from omni.datamodules.grading.grader import Task
from omni.datamodules.grading.gym import Address, is_address, may_pass, read_verdict, run_request, verify_request
from omni.datamodules.tools.provider import Connection, Provider, Result, Schema, ToolError
from omni.modules.errors import OmniError, require
from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import Prompt, Score

_ONE_SEGMENT = re.compile(r"[\w-][\w.-]*", re.ASCII)
_OWN_ROUTES = ("seed_session", "verify", "close_session", "aggregate_metrics", "reverify_mode")
_NOT_ALLOWED = (401, 403, 407)
_CONNECT_SECONDS = 10


class GymServer(Provider):
    """The server at `url`, which must be running. Each row lists the tools that its episodes may call."""

    name = "gym"
    gives_rewards = True

    def __init__(self, url: str) -> None:
        require(is_address(url), f"data.environment: the `url` of `gym` is {url!r}. Write it as http://HOST:PORT.")
        self._address = Address(url)
        try:
            socket.create_connection(self._address.host_and_port, _CONNECT_SECONDS).close()
        except OSError as error:
            raise OmniError(
                f"data.environment: no NeMo Gym server answers at {self._address} ({error}). Start the resources "
                "server first, and give its own host and port."
            ) from error

    def schemas(self, offered: Sequence[Schema]) -> list[Schema]:
        for name in _names(offered):
            require(
                _is_tool(name),
                f"it lists a tool named {name!r}, which is not a tool's route on a NeMo Gym server. Use A to Z, "
                f"digits, `_`, `-` and `.`, and none of {', '.join(_OWN_ROUTES)}.",
            )
        return list(offered)

    def connect(self, prompt: Prompt, seed: int) -> Connection:
        listed = _names(prompt.template_kwargs.get("tools") or ())
        return _GymSession(self._address, Task.of(prompt), list(filter(_is_tool, listed)))


class _GymSession(Connection):
    """One session on the server. No request is repeated, since each one may have changed the session's state."""

    def __init__(self, address: Address, task: Task, tools: Collection[str]) -> None:
        self._address = address
        self._task = task
        self._tools = tools
        self._request = run_request(task)
        if self._request["responses_create_params"].get("parallel_tool_calls") is False:
            self.calls_per_turn = 1

    async def reset(self) -> Result:
        # The session is a cookie. Unless it is `unsafe`, a jar drops those of a server that is given by IP address.
        self._cookies = aiohttp.CookieJar(unsafe=True, quote_cookie=False)
        await self._post("seed_session", self._request)
        return Result()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        if name not in self._tools:
            raise ToolError(f"There is no tool {name!r}.")
        return Result((await self._post(name, dict(arguments)),))

    async def verdict(self, episode: Episode) -> Score:
        text = await self._post("verify", verify_request(self._task, episode))
        try:
            score = read_verdict(text)
        except Stalled as stall:
            score = Score(0.0, error=str(stall))
        return replace(score, error=score.error and f"{self._what('verify')} {score.error}")

    async def _post(self, route: str, body: Mapping[str, Any]) -> str:
        """The reply's text. Each request has a socket of its own, as a server drops idle ones between turns."""
        no_limit = aiohttp.ClientTimeout()  # the toolbox has one
        headers = {"Content-Type": "application/json"}
        try:
            async with aiohttp.ClientSession(cookie_jar=self._cookies, timeout=no_limit, headers=headers) as client:
                data = json.dumps(body, default=str)
                async with client.post(self._address.url_of(route), data=data, allow_redirects=False) as reply:
                    text = await reply.text(errors="replace")
        except aiohttp.ClientError as error:
            raise OmniError(f"{self._what(route)} raised {type(error).__name__}: {error}") from error
        if 200 <= reply.status < 300:
            return text
        is_refusal = reply.status >= 400 and not may_pass(reply.status) and reply.status not in _NOT_ALLOWED
        if is_refusal and route in self._tools:
            raise ToolError(text or f"HTTP {reply.status}")
        raise OmniError(f"{self._what(route)} got HTTP {reply.status}: {text:.500}")

    def _what(self, route: str) -> str:
        return f"the request for /{route} at {self._address}"


def _names(schemas: Sequence[Schema]) -> list[str]:
    return [schema["function"]["name"] for schema in schemas]


def _is_tool(name: str) -> bool:
    return isinstance(name, str) and bool(_ONE_SEGMENT.fullmatch(name)) and name.lower() not in _OWN_ROUTES
