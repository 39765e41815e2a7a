"""No text from a row or a response can steer the terminal, or fail to be written."""

import io
import logging
from pathlib import Path

from omni.app.commands import run
from omni.app.run.folder import RunFolder
from omni.app.run.terminal import show
from omni.modules import OmniError

HOSTILE = "\x1b]0;title\x07\x9b2J\r\ud83d"
WRITTEN_OUT = r"\x1b]0;title\x07\x9b2J\r\ud83d"


def test_errors_and_log_lines_write_control_characters_out(monkeypatch, capsys):
    def command(arguments):
        logging.getLogger("omni.datamodules").warning("Skipped %s", HOSTILE)
        raise OmniError(f"{HOSTILE}\n\tनमस्ते")

    monkeypatch.setattr("omni.app.prepare.main", command)
    assert run(["prepare"]) == 1
    assert capsys.readouterr().err == f"Skipped {WRITTEN_OUT}\nerror: {WRITTEN_OUT}\n\tनमस्ते\n"


def test_printed_lines_fit_any_stream():
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    show(HOSTILE, "é", file=stream)
    assert stream.buffer.getvalue().decode() == f"{WRITTEN_OUT}\n\\xe9\n"


def test_any_text_is_stored_in_rollouts_and_read_back():
    folder = RunFolder(Path("run"))
    texts = [HOSTILE, "\\\ud83d", "\udc00 é \x00\u2028"]
    folder.write_rollouts("train", 1, [{"answer": text} for text in texts])
    assert [group["answer"] for group in folder.read_rollouts("train", 1)] == texts
