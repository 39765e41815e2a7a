"""The entry point."""

import pkgutil
import signal
import sys

from omni.app.main import main


def test_ctrl_c_while_a_command_is_imported_ends_without_a_traceback(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["omni", "fit", "--config", "tiny.yaml"])
    monkeypatch.setattr(pkgutil, "resolve_name", lambda _: signal.default_int_handler(signal.SIGINT, None))
    assert main() == 130
    assert capsys.readouterr() == ("", "")
