"""HTTP to the servers, on a thread of its own, so that requests run while the trainer works."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import aiohttp

from omni.modules.errors import OmniError, require

TOKEN_VARIABLE = "OMNI_SERVER_TOKEN"

Result = TypeVar("Result")


class ServerLost(OmniError):
    """A server has failed in a way that a restart and a refit can mend."""


class ServerFailed(ServerLost):
    """A server can be reached, but answers with a failure of its own."""


class Client:
    """Makes calls to the servers, and turns their failures into `ServerLost` or a user's error."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="omni-servers", daemon=True)
        self._thread.start()
        self._session = self.start(_session()).result()

    def start(self, work: Coroutine[Any, Any, Result]) -> "Future[Result]":
        """Run a coroutine on the client's thread, without waiting for it."""
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def on_all(self, urls: list[str], route: str, body: Any = None, timeout: float | None = None) -> list[Any]:
        """Make one call to every server at once, and wait for the replies."""
        calls = [self.start(self.call(url, route, body, timeout)) for url in urls]
        return [call.result() for call in calls]

    async def call(self, url: str, route: str, body: Any = None, timeout: float | None = None) -> Any:
        """A GET, or with a body a POST."""
        method = "GET" if body is None else "POST"
        limit = aiohttp.ClientTimeout(total=timeout or self._timeout)
        try:
            async with self._session.request(
                method, f"{url}/{route}", json=body, timeout=limit, allow_redirects=False
            ) as response:
                if response.status != 200:
                    _refuse(url, route, response.status, (await response.text(errors="replace"))[:300])
                return await response.json(content_type=None)
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            raise ServerLost(f"{url} did not answer /{route} ({error or type(error).__name__})") from error

    def close(self) -> None:
        async def finish() -> None:
            running = asyncio.all_tasks() - {asyncio.current_task()}
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)
            await self._session.close()

        self.start(finish()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


async def _session() -> aiohttp.ClientSession:
    token = os.environ.get(TOKEN_VARIABLE)
    # A connection per request: one that has idled through an update may be closed just as it is reused.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, headers={"Authorization": f"Bearer {token}"} if token else None)


def _refuse(url: str, route: str, status: int, text: str) -> None:
    require(status != 401, f"{url} refused the token. Give the trainer the server's {TOKEN_VARIABLE}.")
    require(status != 404, f"{url} has no /{route}. Start it with `omni serve`, and give its address without a path.")
    raise (ServerFailed if status >= 500 else OmniError)(f"{url} answered /{route} with status {status}: {text}")
