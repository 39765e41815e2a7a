"""Connections to MCP servers, through the official client. They live on the background event loop."""

import asyncio
import atexit
import base64
import json
import os
import shlex
import sys
from collections.abc import AsyncIterator, Collection, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client

from omni.datamodules.grading import loop
from omni.datamodules.media.markers import KINDS
from omni.datamodules.tools.provider import Connection, Result, Schema, ToolError
from omni.datamodules.tools.results import Part, part_of_bytes
from omni.modules.errors import OmniError, first_line


@dataclass(frozen=True)
class Server:
    """How to reach a server. Data sets that name an equal one share the connection to it."""

    command: tuple[str, ...]
    url: str | None
    values: tuple[tuple[str, str], ...] = field(repr=False)  # the command's environment, or the headers for the URL
    folder: Path | None  # in which the command runs
    start_timeout: float
    per_episode: bool  # if not, all episodes of this process share one connection

    def __str__(self) -> str:
        if self.url is None:
            return f"the MCP server `{shlex.join(self.command)}`"
        return f"the MCP server at {urlsplit(self.url)._replace(query='').geturl()}"


class Caller(Connection):
    """One episode's use of a server. After a fault, the episodes that begin later get a new connection."""

    def __init__(self, server: Server, tools: Collection[str]) -> None:
        self._server = server
        self._tools = tools
        self._link: _Link | None = None

    async def reset(self) -> Result:
        self._link = _join(self._server)
        await self._link.client()
        return Result()

    async def call(self, name: str, arguments: Mapping[str, Any]) -> Result:
        if name not in self._tools:
            raise ToolError(f"There is no tool {name!r}.")
        assert self._link is not None
        client = await self._link.client()
        try:
            result = await client.call_tool(name, dict(arguments))
        except MCPError as error:
            if error.code == types.INVALID_PARAMS:  # how some servers refuse arguments
                raise ToolError(error.message) from error
            self._link.is_retired = True
            raise OmniError(f"{self._server} failed: {error.message}") from error
        except (
            asyncio.CancelledError
        ):  # at the time limit. A tool that blocks its server would hold up all later calls.
            self._link.is_retired = True
            raise
        if result.is_error:
            texts = [block.text for block in result.content if isinstance(block, types.TextContent)]
            raise ToolError("\n".join(texts) or _structured(result) or "The tool reported an error.")
        return Result(_parts(result))

    async def close(self) -> None:
        if (link := self._link) is not None:
            self._link = None
            await link.leave()


async def list_tools(server: Server) -> dict[str, Schema]:
    """The schemas of all the server's tools, by name."""
    link = _join(server)
    try:
        client = await link.client()
        async with asyncio.timeout(server.start_timeout):
            pages = [await client.list_tools()]
            while pages[-1].next_cursor:
                pages.append(await client.list_tools(cursor=pages[-1].next_cursor))
    except (MCPError, TimeoutError, ValueError) as error:
        link.is_retired = True
        raise OmniError(f"{server} does not list its tools: {_cause(error)}") from error
    finally:
        await link.leave()
    return {tool.name: _schema(tool) for page in pages for tool in page.tools}


class _Link:
    """One connection, with its process if it has one. The client must be entered and left by one task, its own."""

    def __init__(self, server: Server) -> None:
        self.server = server
        self.process = os.getpid()  # a forked process cannot use it
        self.users = 0
        self.is_retired = server.per_episode  # it gets no new users, and ends with the last
        self._client: Client | None = None
        self._trouble = "is closed"
        self._is_settled = asyncio.Event()
        self._scope = anyio.CancelScope(deadline=anyio.current_time() + server.start_timeout)
        self._task = asyncio.create_task(self._hold())

    async def client(self) -> Client:
        await self._is_settled.wait()
        if self._client is None:
            raise OmniError(f"{self.server} {self._trouble}")
        return self._client

    async def leave(self) -> None:
        self.users -= 1
        if self.is_retired and not self.users:
            await self.end()

    async def end(self) -> None:
        self._scope.cancel()
        await asyncio.shield(self._task)

    async def _hold(self) -> None:
        try:
            with self._scope:
                async with _connected(self.server) as self._client:
                    self._scope.deadline = float("inf")
                    self._is_settled.set()
                    await anyio.sleep_forever()
            if self._client is None:
                self._trouble = f"did not answer within its `start_timeout` of {self.server.start_timeout:g} s"
        except Exception as error:  # whatever the transport raises, often in a group
            self._trouble = f"{'cannot be reached' if self._client is None else 'was lost'}: {_cause(error)}"
        finally:
            self._client = None
            self.is_retired = True
            self._is_settled.set()
            _links.remove(self)


_links: list[_Link] = []  # those that are open, or still closing


def _join(server: Server) -> _Link:
    """A connection, which the caller must `leave`."""
    usable = (link for link in _own_links() if link.server == server and not link.is_retired)
    if (link := next(usable, None)) is None:
        link = _Link(server)
        _links.append(link)
    link.users += 1
    return link


def _own_links() -> list[_Link]:
    return [link for link in _links if link.process == os.getpid()]


@atexit.register
def end_all() -> None:
    """Closes this process's connections, and ends the servers that it has started."""
    for ending in [loop.background().submit(link.end()) for link in _own_links()]:
        ending.result()


@asynccontextmanager
async def _connected(server: Server) -> AsyncIterator[Client]:
    values = dict(server.values)
    if server.url is None:
        program, *arguments = server.command
        parameters = StdioServerParameters(command=program, args=arguments, env=values, cwd=server.folder)
        # A notebook's `sys.stderr` is no file, which a process could write to.
        async with Client(stdio_client(parameters, sys.__stderr__ or sys.stderr)) as client:
            yield client
        return
    # Over HTTP, only the older versions of the protocol have sessions, by which a server could tell episodes apart.
    mode = "legacy" if server.per_episode else "auto"
    async with (
        httpx2.AsyncClient(headers=values, timeout=None, trust_env=False, limits=httpx2.Limits()) as http,
        Client(streamable_http_client(server.url, http_client=http, max_sse_event_size=None), mode=mode) as client,
    ):
        yield client


def _cause(error: Exception) -> str:
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return first_line(error) or type(error).__name__


def _schema(tool: types.Tool) -> Schema:
    parameters = {"type": "object", "properties": {}} | tool.input_schema
    function = {"name": tool.name, "description": (tool.description or "").strip(), "parameters": parameters}
    return {"type": "function", "function": function}


def _parts(result: types.CallToolResult) -> tuple[Part, ...]:
    """Servers usually repeat structured content as a text, so it is shown only where there is none."""
    found = [_part(block) for block in result.content]
    if not any(isinstance(block, types.TextContent) for block in result.content):
        found.append(_structured(result))
    parts: list[Part] = []
    for part in filter(None, found):
        if isinstance(part, str) and parts and isinstance(parts[-1], str):  # such as the items of a list
            parts[-1] += f"\n{part}"
        else:
            parts.append(part)
    return tuple(parts)


def _structured(result: types.CallToolResult) -> str:
    return "" if result.structured_content is None else json.dumps(result.structured_content, ensure_ascii=False)


def _part(block: types.ContentBlock) -> Part:
    if isinstance(block, types.TextContent):
        return block.text
    if isinstance(block, types.ImageContent | types.AudioContent):
        return part_of_bytes(base64.b64decode(block.data), f"{block.type}/*")
    if isinstance(block, types.ResourceLink):  # it is named, and never fetched
        return f"{block.name}: {block.uri}"
    resource = block.resource
    if isinstance(resource, types.TextResourceContents):
        return resource.text
    data = base64.b64decode(resource.blob)
    kind = (resource.mime_type or "").partition("/")[0]
    if kind in KINDS:
        return part_of_bytes(data, resource.mime_type)
    if kind == "text" or resource.mime_type == "application/json":
        return data.decode(errors="replace")
    return f"{resource.uri}: {len(data)} bytes of {resource.mime_type or 'an unknown type'}, which cannot be shown"
