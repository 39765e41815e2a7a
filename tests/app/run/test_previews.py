"""The small copies of media in the run folder."""

from pathlib import Path

import numpy
import PIL.Image
import PIL.ImageDraw
import pytest

from omni.app.run.previews import Previews
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile
from omni.datamodules.media.views import VideoStretch
from omni.modules.types.prompts import Message
from tests import recordings
from tests.helpers import picture, prompt

FOLDER = Path("media")


def describe(previews, *parts):
    return previews.describe(prompt((Message("user", (*parts, "What is it?")),)))


def test_each_kind_is_stored_small_and_once():
    parts = (picture(size=(2000, 1000)), recordings.video(10, use_sound=True), recordings.sound(20, pitch=440))
    found = describe(Previews(FOLDER, 1), *parts)
    assert [media["kind"] for media in found] == ["image", "video", "audio", "audio"]
    image, sheet, _, sound = (FOLDER / media["preview"] for media in found)
    assert PIL.Image.open(image).size == (512, 256)

    corners = [(4 + 52 * column, 4 + 48 * row) for row in (0, 1) for column in (0, 1)]
    frames = [PIL.Image.open(sheet).crop((x, y, x + 48, y + 32)) for x, y in corners]
    assert list(map(recordings.number_of, frames)) == [0, 3, 6, 9]

    samples = AudioFile("preview", sound.read_bytes).samples(16000)
    assert len(samples) / 16000 == pytest.approx(15, abs=0.2)
    assert numpy.abs(numpy.fft.rfft(samples[16000:32000])).argmax() == 440

    files = {path: path.stat().st_mtime_ns for path in FOLDER.iterdir()}
    assert describe(Previews(FOLDER, 1), *parts) == found
    assert {path: path.stat().st_mtime_ns for path in FOLDER.iterdir()} == files


def test_a_stretch_of_a_video_keeps_its_true_times(monkeypatch):
    stamps = []
    monkeypatch.setattr(PIL.ImageDraw.ImageDraw, "text", lambda _, place, text, **__: stamps.append(text))
    (found,) = describe(Previews(FOLDER, 1), VideoStretch(recordings.video(30), range(15, 22)))
    assert (found["seconds"], stamps) == ([0.5, 0.733], ["0.50 s", "0.57 s", "0.63 s", "0.70 s"])


def test_the_folder_stays_within_its_limit_across_restarts(caplog):
    for restart in range(2):
        found = describe(Previews(FOLDER, 0.02), *(picture(20 * restart + seed) for seed in range(20)))
        assert found[-1]["preview"] is None
        assert 0.015 < sum(path.stat().st_size for path in FOLDER.iterdir()) / 2**20 <= 0.02
    assert caplog.text.count("log.preview_mib") == 2


def test_zero_turns_them_off():
    assert describe(Previews(FOLDER, 0), picture()) == [{"kind": "image", "name": "picture 0", "preview": None}]
    assert not FOLDER.exists()


def test_a_failure_costs_only_that_preview(caplog):
    broken, whole = describe(Previews(FOLDER, 1), ImageFile("torn.png", lambda: b"not a picture"), picture())
    assert broken["preview"] is None
    assert (FOLDER / whole["preview"]).is_file()
    assert "No preview of torn.png" in caplog.text
    Path("file").touch()
    assert describe(Previews(Path("file/media"), 1), picture())[0]["preview"] is None
