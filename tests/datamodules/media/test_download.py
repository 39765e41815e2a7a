"""Media by URL, from a server on loopback."""

import asyncio
import base64
import threading
from contextlib import suppress
from pathlib import Path

import pytest

from omni.datamodules.media import download
from omni.modules import OmniError
from tests.datamodules.samples import ready, serving
from tests.helpers import picture, write_jsonl


@pytest.fixture
def server(monkeypatch):
    """Its address, and the paths that it was asked for."""
    asked, finished, data = [], threading.Event(), picture()._data

    def drip(request, start):
        request.wfile.write(start)
        while not finished.wait(0.02):
            request.wfile.write(b"H")

    def respond(request):
        asked.append(request.path)
        replies = {
            "/gr%C3%BCn%201.png": lambda: request.reply(data),
            "/moved": lambda: request.reply(b"", 302, {"Location": "/gr%C3%BCn%201.png"}),
            "/ftp": lambda: request.reply(b"", 302, {"Location": f"{address.replace('http', 'ftp')}/a.png"}),
            "/circle": lambda: request.reply(b"", 302, {"Location": "/circle"}),
            "/large": lambda: request.reply(b"", headers={"Content-Length": 1 << 40}),
            "/unannounced": lambda: request.reply(data * 3, headers={"Content-Length": None}),
            "/short": lambda: request.reply(data[:100], headers={"Content-Length": len(data)}),
            "/gone": lambda: request.reply(b"", 404),
            "/busy": lambda: request.reply(*[(b"", 503), (b"", 429), (data, 200)][len(asked) - 1]),
            "/dropped": lambda: request.reply(data) if len(asked) > 1 else None,
            "/down": lambda: request.reply(b"", 503),
            "/tomorrow": lambda: request.reply(b"", 429, {"Retry-After": 86400}),
            "/drip": lambda: drip(request, b"HTTP/1.1 200 OK\r\nSlow: "),
            "/drip-body": lambda: drip(request, b"HTTP/1.1 200 OK\r\n\r\n"),
        }
        with suppress(ConnectionError):
            replies[request.path]()

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "MAX_BYTES", 2 * len(data))
    monkeypatch.setattr(download, "RETRY_PAUSES", (0.01, 0.01))
    with serving(respond) as address:
        yield address, asked
        finished.set()


def image_at(url, **options):
    path = write_jsonl("rows.jsonl", [{"question": "?", "answer": 1, "image": url}])
    return ready(path, **options).stream.take(1)[0].images[0]


def test_nothing_is_fetched_unless_it_is_allowed_and_used(server):
    address, asked = server
    with pytest.raises(OmniError, match=r"data\.allow_media_urls"):
        image_at(f"{address}/moved")
    image = image_at(f"{address}/moved", allow_media_urls=True)
    assert asked == []
    assert (image.digest(), image.load().size) == (picture().digest(), (96, 64))
    assert len(asked) == 2
    assert image_at(f"{address}/grün 1.png", allow_media_urls=True).size() == (96, 64)


@pytest.mark.parametrize(("path", "tries"), [("busy", 3), ("dropped", 2)])
def test_passing_trouble_is_retried(server, path, tries):
    address, asked = server
    assert image_at(f"{address}/{path}", allow_media_urls=True).load().size == (96, 64)
    assert len(asked) == tries


@pytest.mark.parametrize(
    ("path", "complaint", "tries"),
    [
        ("large", "download is over", 1),
        ("unannounced", "download is over", 1),
        ("short", "cut off", 3),
        ("gone", "404", 1),
        ("down", "503", 3),
        ("tomorrow", "429", 1),
        ("ftp", "unknown url type", 1),
        ("circle", "redirected over 10 times", 11),
        ("drip", "takes over 0.2 seconds", 1),
        ("drip-body", "takes over 0.2 seconds", 1),
    ],
)
def test_a_failed_download_is_named(server, monkeypatch, path, complaint, tries):
    if path.startswith("drip"):
        monkeypatch.setattr(download, "MAX_SECONDS", 0.2)
    with pytest.raises(OmniError, match=f"cannot read the image .*/{path} .*{complaint}"):
        image_at(f"{server[0]}/{path}", allow_media_urls=True).load()
    assert len(server[1]) == tries


def test_a_signed_address_arrives_as_written_and_without_the_users_passwords(monkeypatch):
    """Also from a notebook, whose thread runs a loop."""
    seen = []

    def respond(request):
        seen.append((request.path, request.headers["Authorization"]))
        request.reply(b"data", 302 if len(seen) == 1 else 200, {"Location": "b c?key=%2F%3d%7E"})

    async def cell(url):
        return download.download(url)

    Path("netrc").write_text("machine 127.0.0.1 login me password secret\n")
    monkeypatch.setenv("NETRC", "netrc")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(respond) as address:
        assert asyncio.run(cell(f"{address}/a?key=%2F%3d")) == b"data"
    assert seen == [("/a?key=%2F%3d", None), ("/b%20c?key=%2F%3d%7E", None)]


@pytest.mark.parametrize("scheme", ["http://", ""])
def test_the_proxy_of_the_environment_is_used_unless_the_host_is_exempt(server, monkeypatch, scheme):
    address, asked = server
    proxied = []

    def respond(request):
        proxied.append((request.path, request.headers["Proxy-Authorization"]))
        request.reply(b"from the proxy")

    with serving(respond) as proxy:
        monkeypatch.setenv("http_proxy", proxy.replace("http://", f"{scheme}me:secret@"))
        assert download.download(f"{address}/moved") == picture()._data
        monkeypatch.setenv("no_proxy", "elsewhere")
        assert download.download(f"{address}/moved") == b"from the proxy"
    assert proxied == [(f"{address}/moved", f"Basic {base64.b64encode(b'me:secret').decode()}")]
    assert len(asked) == 2
