"""Fetching one media file over HTTP, within a size and a time."""

import asyncio
import random
import socket
import time
from urllib.parse import quote, urljoin
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from omni.datamodules.grading import loop

MAX_BYTES = 512 << 20
MAX_SECONDS = 120.0  # for all tries together
RETRY_PAUSES = (1.0, 4.0)  # seconds before the second try, and before the third

_MAX_REDIRECTS = 10
_MAX_HEADER_BYTES = 1 << 16
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class _PassingTrouble(OSError):
    """The same request could succeed a moment later: the server is busy, or the connection broke."""

    def __init__(self, cause: object, retry_after: str = "") -> None:
        super().__init__(str(cause))
        self.requested_pause = float(retry_after) if retry_after.isdecimal() else 0.0


def download(url: str) -> bytes:
    """The file's bytes. Every failure is an OSError."""
    reading = _read_with_retries(url, time.monotonic() + MAX_SECONDS)
    try:
        return loop.background().run(asyncio.wait_for(reading, MAX_SECONDS))
    except TimeoutError as error:
        raise OSError(f"the download takes over {MAX_SECONDS:g} seconds") from error
    except (aiohttp.ClientError, ValueError) as error:
        raise OSError(str(error)) from error


async def _read_with_retries(url: str, deadline: float) -> bytes:
    for usual_pause in RETRY_PAUSES:
        try:
            return await _read(url)
        except _PassingTrouble as trouble:
            # Spread, so that ranks which were refused together do not return together. The run's seed is left alone.
            pause = max(usual_pause * random.SystemRandom().uniform(0.5, 1), trouble.requested_pause)
            if time.monotonic() + pause >= deadline:
                raise
        await asyncio.sleep(pause)
    return await _read(url)


async def _read(url: str) -> bytes:
    """One try. Redirects are followed here, since each host may need another proxy."""
    try:
        async with aiohttp.ClientSession(auto_decompress=False, max_field_size=_MAX_HEADER_BYTES) as session:
            for _ in range(_MAX_REDIRECTS + 1):
                # Escapes stay as they are written: a signed URL is valid in one spelling only.
                address = URL(quote(url, safe="%/:=&?~#+!$,;'@()*[]", errors="surrogateescape"), encoded=True)
                if address.scheme not in ("http", "https"):
                    raise OSError(f"unknown url type: {address.scheme}")
                headers = {"Accept-Encoding": "identity"}
                async with session.get(address, headers=headers, proxy=_proxy(address), allow_redirects=False) as reply:
                    if reply.status not in (301, 302, 303, 307, 308) or "Location" not in reply.headers:
                        return await _body(reply)
                    url = urljoin(url, reply.headers["Location"])
    except aiohttp.ClientPayloadError as error:
        raise _PassingTrouble("the download was cut off") from error
    except aiohttp.ClientConnectorError as error:
        if isinstance(error.os_error, ConnectionError) or error.errno == socket.EAI_AGAIN:
            raise _PassingTrouble(error) from error
        raise
    except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError) as error:
        raise _PassingTrouble(error) from error
    raise OSError(f"it is redirected over {_MAX_REDIRECTS} times")


async def _body(reply: aiohttp.ClientResponse) -> bytes:
    refusal = f"HTTP Error {reply.status}: {reply.reason}"
    if reply.status in _PASSING_STATUSES:
        raise _PassingTrouble(refusal, reply.headers.get("Retry-After", ""))
    if reply.status >= 300:
        raise OSError(refusal)
    data = bytearray()
    while max(len(data), reply.content_length or 0) <= MAX_BYTES:
        if not (block := await reply.content.readany()):
            return bytes(data)
        data += block
    raise OSError(f"the download is over {MAX_BYTES >> 20} MiB")


def _proxy(address: URL) -> str | None:
    """The one that the environment names. aiohttp's `trust_env` would also send ~/.netrc's passwords to rows' hosts."""
    proxy = getproxies().get(address.scheme)
    if not proxy or proxy_bypass(address.raw_authority):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
