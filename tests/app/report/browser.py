"""Starts headless Chromium or Firefox, and connects to it over WebDriver BiDi, which both speak.

No name resolves in either, so they reach no network. They listen on loopback, at a port of their choice.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress

import pytest
from websockets.sync.client import connect

from tests.app.report.tab import Tab

_CHROMIUM_FLAGS = [
    "--headless",
    "--remote-debugging-pipe",  # so that only its driver listens
    "--no-sandbox",  # which cannot start as root
    "--disable-gpu",
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-smooth-scrolling",
    # These only cost time: the browser's own pages, and keeping or renewing a process's state for each page.
    "--disable-features=WebUIOmniboxPopup,WebUIOmniboxAimPopup,InitialWebUI,BackForwardCache,RenderDocument",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# Under remote control, Firefox itself turns off its updates and telemetry.
_FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,  # no names over HTTPS either
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "general.smoothScroll": False,
    "browser.sessionhistory.max_total_viewers": 0,
    "browser.newtab.preload": False,
    "ui.prefersReducedMotion": 1,  # or it animates its own toolbar at each load
    "layout.css.prefers-color-scheme.content-override": 1,  # light
}


@contextmanager
def chromium(profile):
    """A tab of Chromium, which is set to the dark colour scheme."""
    driver = _program("chromium-driver", "chromedriver")
    options = {
        "binary": _program("chromium", "chromium", "chromium-browser", "google-chrome"),
        "args": [*_CHROMIUM_FLAGS, "--force-dark-mode", f"--user-data-dir={profile}"],
    }
    with _tab([driver, "--port=0"], r"started successfully on port (\d+)", {"goog:chromeOptions": options}) as tab:
        yield tab


@contextmanager
def firefox(profile):
    """A tab of Firefox, which is set to the light colour scheme."""
    program = _program("firefox-esr", "firefox-esr", "firefox")
    lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in _FIREFOX_PREFERENCES.items())
    (profile / "user.js").write_text("".join(lines))
    command = [program, "--headless", "--no-remote", "--profile", profile, "--remote-debugging-port=0"]
    with _tab(command, r"BiDi listening on ws://127\.0\.0\.1:(\d+)", {}) as tab:
        yield tab


def _program(package, *names):
    """The first of the programs that is installed. Without any, the test is skipped, but fails in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    return give_up(f"{names[0]} is not installed: apt-get install {package}")


@contextmanager
def _tab(command, port_pattern, capabilities):
    """Runs a program until the block ends, and opens a session at the port that it prints."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, start_new_session=True, **pipes) as process:
        try:
            address = f"ws://127.0.0.1:{_port(process, port_pattern)}/session"
            with connect(address, proxy=None, max_size=None, ping_interval=None) as connection:
                yield Tab(connection, capabilities)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def _port(process, pattern):
    printed = ""
    for line in process.stdout:
        if found := re.search(pattern, line):
            threading.Thread(target=process.stdout.read, daemon=True).start()  # a full pipe would block the program
            return found[1]
        printed += line
    raise RuntimeError(f"{process.args[0]} did not start:\n{printed}")
