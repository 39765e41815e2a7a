"""Fetching one media file over HTTP, within a size and a time."""

import http.client
import threading
import time
import urllib.parse
import urllib.request
from concurrent.futures import Future

MAX_BYTES = 512 << 20
MAX_SECONDS = 120.0


def download(url: str) -> bytes:
    """Raises OSError. A socket's timeout alone would wait for ever on a server that sends a byte now and then."""
    result: Future[bytes] = Future()

    def work() -> None:
        try:
            result.set_result(_read(url, time.monotonic() + MAX_SECONDS))
        except (OSError, ValueError, http.client.HTTPException) as error:
            result.set_exception(error if isinstance(error, TimeoutError) else OSError(str(error)))

    threading.Thread(target=work, daemon=True).start()
    try:
        return result.result(MAX_SECONDS)
    except TimeoutError as error:
        raise OSError(f"the download takes over {MAX_SECONDS:g} seconds") from error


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
            raise OSError("the download was cut off")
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
