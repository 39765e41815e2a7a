"""Fetching one media file over HTTP, within a size and a time."""

import http.client
import random
import socket
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from concurrent.futures import Future

MAX_BYTES = 512 << 20
MAX_SECONDS = 120.0  # for all tries together
RETRY_PAUSES = (1.0, 4.0)  # seconds before the second try, and before the third

_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


def download(url: str) -> bytes:
    """Raises OSError. A socket's timeout alone would wait for ever on a server that sends a byte now and then."""
    result: Future[bytes] = Future()

    def work() -> None:
        try:
            result.set_result(_read_with_retries(url, time.monotonic() + MAX_SECONDS))
        except (OSError, ValueError, http.client.HTTPException) as error:
            result.set_exception(error if isinstance(error, TimeoutError) else OSError(str(error)))

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(MAX_SECONDS)
    except TimeoutError as error:
        raise OSError(f"the download takes over {MAX_SECONDS:g} seconds") from error


def _read_with_retries(url: str, deadline: float) -> bytes:
    for usual_pause in RETRY_PAUSES:
        try:
            return _read(url, deadline)
        except (OSError, http.client.IncompleteRead) as error:
            # Spread, so that ranks which were refused together do not return together. The run's seed is left alone.
            pause = max(usual_pause * random.SystemRandom().uniform(0.5, 1), _requested_pause(error))
            if not _may_pass(error) or time.monotonic() + pause >= deadline:
                raise
        time.sleep(pause)
    return _read(url, deadline)


def _may_pass(error: Exception) -> bool:
    """Whether the same request could succeed a moment later: the server is busy, or the connection broke."""
    if isinstance(error, urllib.error.HTTPError):
        return error.code in _PASSING_STATUSES
    cause = error.reason if isinstance(error, urllib.error.URLError) else error
    if isinstance(cause, socket.gaierror):
        return cause.errno == socket.EAI_AGAIN
    return isinstance(cause, ConnectionError | http.client.IncompleteRead)


def _requested_pause(error: Exception) -> float:
    seconds = error.headers.get("Retry-After", "") if isinstance(error, urllib.error.HTTPError) else ""
    return float(seconds) if seconds.isdecimal() else 0.0


def _read(url: str, deadline: float) -> bytes:
    too_large = f"the download is over {MAX_BYTES >> 20} MiB"
    with _opener().open(urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]"), timeout=MAX_SECONDS) as response:
        if (response.length or 0) > MAX_BYTES:
            raise OSError(too_large)
        data = bytearray()
        while block := response.read1(1 << 20):
            data += block
            if len(data) > MAX_BYTES:
                raise OSError(too_large)
            if time.monotonic() > deadline:
                raise TimeoutError
        if response.length:
            raise ConnectionError("the download was cut off")
        return bytes(data)


def _opener() -> urllib.request.OpenerDirector:
    """Unlike the default one, it follows no redirect to another protocol."""
    opener = urllib.request.OpenerDirector()
    for handler in (
        urllib.request.ProxyHandler,
        urllib.request.HTTPHandler,
        urllib.request.HTTPSHandler,
        urllib.request.HTTPRedirectHandler,
        urllib.request.HTTPDefaultErrorHandler,
        urllib.request.HTTPErrorProcessor,
        urllib.request.UnknownHandler,
    ):
        opener.add_handler(handler())
    return opener
