"""The tools of a server that speaks the Model Context Protocol: a program that Omni starts, or one at a URL."""

import importlib.util
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from omni.datamodules.grading import loop
from omni.datamodules.grading.gym import is_address
from omni.datamodules.tools.provider import Connection, Provider, Schema
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt

_WHERE = "data.tools: `mcp`"
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_SECRET_HEADER = re.compile(r"auth|key|token|secret|password|cookie", re.IGNORECASE)


class MCPServer(Provider):
    """Give either a `command` with its `env`, or a `url` with its `headers`. Making it lists the server's tools.

    In the values of `env` and `headers`, `${NAME}` stands for an environment variable. `tools` are the names that may
    be called; unset, they are all. With `per_episode`, each episode has a connection, and so a process, of its own.
    """

    name = "mcp"

    def __init__(
        self,
        command: str | Sequence[str] | None = None,
        env: Mapping[str, Any] | None = None,
        url: str | None = None,
        headers: Mapping[str, str] | None = None,
        tools: Sequence[str] | None = None,
        per_episode: bool = False,
        start_timeout: float = 120,
    ) -> None:
        require(importlib.util.find_spec("mcp"), f"{_WHERE} needs the MCP client: pip install 'omni-grpo[mcp]'.")
        from omni.datamodules.tools.remote import mcp_client  # the client is optional, and slow to import

        require((command is None) != (url is None), f"{_WHERE} needs either a `command` or a `url`, and not both.")
        require(isinstance(per_episode, bool), f"{_WHERE} needs true or false as `per_episode`.")
        require(
            isinstance(start_timeout, int | float) and start_timeout > 0,
            f"{_WHERE} needs a number of seconds above 0 as `start_timeout`.",
        )
        tools = [tools] if isinstance(tools, str) else tools
        require(
            tools is None or (isinstance(tools, Sequence) and tools and all(isinstance(name, str) for name in tools)),
            f"{_WHERE} has {tools!r} as `tools`. Give a list of names, or leave it out to allow all.",
        )
        server = partial(mcp_client.Server, start_timeout=start_timeout, per_episode=per_episode)
        if url is None:
            require(not headers, f"{_WHERE} sends `headers` only to a `url`. For a `command`, use `env`.")
            self._server = server(_words(command), None, _filled(env, "env"), Path.cwd())
        else:
            require(not env, f"{_WHERE} gives `env` only to a `command`. For a `url`, use `headers`.")
            self._server = server((), url, _filled(headers, "headers"), None)
            _check_address(url, headers or {})
        try:
            listed = loop.background().run(mcp_client.list_tools(self._server))
        except OmniError as error:
            remedy = "Start it first, and check the `url`" if url else "Check that the `command` starts one over stdio"
            raise OmniError(f"data.tools: {error}. {remedy}.") from error
        require(listed, f"data.tools: {self._server} lists no tools. Choose another, or remove it.")
        for name in tools or ():
            require(name in listed, f"data.tools: {self._server} has no tool `{name}`. It has: {', '.join(listed)}.")
        self._schemas = {name: listed[name] for name in tools or listed}

    def schemas(self, offered: Sequence[Schema]) -> list[Schema]:
        return list(self._schemas.values())

    def connect(self, prompt: Prompt, seed: int) -> Connection:
        from omni.datamodules.tools.remote import mcp_client

        return mcp_client.Caller(self._server, self._schemas)


def _words(command: Any) -> tuple[str, ...]:
    """A text is split as a shell would split it, though no shell runs."""
    try:
        words = shlex.split(command) if isinstance(command, str) else command
    except ValueError as error:
        raise OmniError(f"{_WHERE} cannot split its `command`: {error}. Give a list of words.") from error
    require(isinstance(words, Sequence) and words, f"{_WHERE} needs a text or a list of words as `command`.")
    return tuple(re.sub("^~(?=/)", lambda _: str(Path.home()), str(word)) for word in words)


def _filled(values: Mapping[str, Any] | None, option: str) -> tuple[tuple[str, str], ...]:
    """The names and values, with the environment's variables filled in."""

    def variable(match: re.Match[str]) -> str:
        require(match[1] in os.environ, f"{_WHERE} names {match[0]} in its `{option}`, which is not set. Export it.")
        return os.environ[match[1]].strip()

    require(isinstance(values, Mapping | None), f"{_WHERE} needs names with values as `{option}`.")
    return tuple((str(name), _VARIABLE.sub(variable, str(value))) for name, value in (values or {}).items())


def _check_address(url: str, headers: Mapping[str, str]) -> None:
    """Options are stored in the run's folder and in its checkpoints, so they may hold no secret."""
    require(is_address(url), f"{_WHERE} has {url!r} as `url`. Write it as http://HOST:PORT/mcp.")
    example = 'as in {Authorization: "Bearer ${MY_TOKEN}"}'
    require("@" not in urlsplit(url).netloc, f"{_WHERE} has a login in its `url`. Use `headers`, {example}.")
    for name, value in headers.items():
        require(
            _VARIABLE.search(str(value)) or not _SECRET_HEADER.search(str(name)),
            f"{_WHERE} has the header `{name}` written out, which would be stored with the run. Name an environment "
            f"variable, {example}.",
        )
