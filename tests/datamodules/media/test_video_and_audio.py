"""Decoding: the right frames and samples, or a clear error."""

import io
import math
import multiprocessing
import random
from collections import defaultdict
from fractions import Fraction
from pathlib import Path

import av
import numpy
import pytest

from omni.datamodules.generated.clips import blinks, both_colors, mp4
from omni.datamodules.generated.scenes import COLORS
from omni.datamodules.media import audio, containers, video
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.modules import OmniError
from tests.helpers import picture
from tests.recordings import movie, number_of, painted, recording, tone

OPEN_GOP = {"x264-params": "open-gop=1:keyint=10:min-keyint=10:scenecut=0:b-adapt=0"}


@pytest.mark.parametrize(
    ("form", "codec", "options"),
    [
        ("mp4", "h264", {"g": "10"}),
        ("mp4", "h264", OPEN_GOP),
        ("avi", "h264", {"g": "10"}),
        ("mpegts", "h264", OPEN_GOP),
        ("webm", "libvpx-vp9", {"g": "10"}),
        ("matroska", "mpeg4", {"bf": "2"}),
    ],
)
def test_the_frames_are_those_asked_for(form, codec, options):
    clip = VideoFile("clip", movie(50, 25, form, codec, options))
    assert clip.timing() == (50, 25)
    for indices in (range(50), [0, 0, 9, 19, 20, 33, 49], *([index] for index in range(50))):
        assert [number_of(frame) for frame in clip.frames(indices)] == list(indices)


def test_only_the_stretches_with_wanted_frames_are_decoded():
    data = bytearray(movie(300, options={"g": "10"}))
    with av.open(io.BytesIO(data)) as opened:
        for packet in list(opened.demux(video=0))[50:250]:
            data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    clip = VideoFile("clip", bytes(data))
    assert [number_of(frame) for frame in clip.frames([3, 285, 299])] == [3, 285, 299]
    with pytest.raises(OmniError, match="damaged"):
        list(clip.frames([150]))


def test_a_fractional_frame_rate_is_kept():
    assert VideoFile("clip", movie(9, Fraction(30000, 1001))).timing() == (9, 30000 / 1001)


@pytest.mark.parametrize("form", ["mp4", "matroska"])
def test_a_variable_frame_rate_counts_as_its_mean(form):
    clip = VideoFile("clip", movie(40, 30, form, times=[*range(20), *range(20, 120, 5)]))
    count, fps = clip.timing()
    assert (count - 1) / fps == pytest.approx(115 / 30, abs=0.15)
    assert [number_of(frame) for frame in clip.frames([0, 19, 21, 39])] == [0, 19, 21, 39]


@pytest.mark.parametrize("turns", [1, 2, 3])
def test_a_rotated_video_comes_upright(turns):
    (frame,) = VideoFile("clip", movie(8, turn=90 * turns)).frames([5])
    assert numpy.abs(numpy.asarray(frame, dtype=int) - numpy.rot90(painted(5), turns)).mean() < 10


def test_a_file_that_was_cut_short_has_the_frames_that_are_left():
    data = movie(100, form="avi", codec="mpeg4")
    clip = VideoFile("clip", data[: len(data) * 2 // 3])
    count, _ = clip.timing()
    assert 10 < count < 100
    assert [number_of(frame) for frame in clip.frames([0, count - 1])] == [0, count - 1]


def test_the_digest_follows_the_content_wherever_it_is_kept():
    data = movie(3)
    Path("a.mp4").write_bytes(data)
    assert len({VideoFile("clip", source).digest() for source in (Path("a.mp4"), data, lambda: data)}) == 1
    others = [VideoFile("clip", movie(count)) for count in (3, 4)]
    others += [VideoFrames("clip", [picture(0), picture(seed)], fps) for seed, fps in ((1, 1), (1, 2), (2, 1))]
    assert len({clip.digest() for clip in others}) == 5


@pytest.mark.parametrize(
    ("form", "codec", "rate", "channels"),
    [
        ("wav", "pcm_s16le", 44100, 2),
        ("wav", "pcm_u8", 8000, 1),
        ("flac", "flac", 96000, 6),
        ("mp3", "mp3", 22050, 2),
        ("ogg", "libopus", 48000, 2),
    ],
)
def test_a_sound_becomes_the_mean_of_its_channels_at_the_wanted_rate(form, codec, rate, channels):
    """Otherwise the trainer and the engine could disagree on its length."""
    voice = 0.5 * numpy.sin(2 * numpy.pi * 440 * numpy.arange(rate) / rate).astype("f4")
    samples = AudioFile("sound", recording([voice, *[0 * voice] * (channels - 1)], rate, form, codec)).samples(16000)
    assert (samples.dtype, samples.shape) == (numpy.float32, (16000,))
    assert numpy.abs(numpy.fft.rfft(samples)).argmax() == 440
    assert samples.std() == pytest.approx(voice.std() / channels, rel=0.1)


@pytest.mark.parametrize(
    ("use", "complaint"),
    [
        (lambda: VideoFile("a.mp4", Path("a.mp4")).digest(), "cannot read the video a.mp4 .No such file"),
        (lambda: VideoFile("a.mp4", b"").timing(), "a.mp4 .it is damaged"),
        (lambda: VideoFile("a.mp4", movie(30)[:900]).timing(), "a.mp4 .it is damaged"),
        (lambda: VideoFile("a.mp4", movie(2).replace(b"avc", b"zzz")).timing(), "a.mp4 has an unknown codec"),
        (lambda: VideoFile("a.wav", recording([tone(0.1)])).timing(), "a.wav has no pictures"),
        (lambda: VideoFile("a.mp4", movie(2), use_sound=True).sound.samples(16000), "a.mp4 has no sound track"),
        (lambda: VideoFile("a.mp4", movie(3, Fraction(1, 2000))).timing(), "limit of 3600 seconds"),
        (lambda: VideoFrames("frames", []), "has no frames"),
        (lambda: VideoFrames("frames", [picture()], fps=0), "frame rate above 0"),
        (lambda: AudioFile("a.wav", b"some text").samples(16000), "cannot read the sound a.wav"),
        (lambda: AudioFile("a.wav", recording([tone(0.1) * numpy.nan])).samples(16000), "not numbers"),
    ],
)
def test_a_bad_file_is_named(use, complaint):
    with pytest.raises(OmniError, match=complaint):
        use()


def test_the_limits_hold(monkeypatch):
    monkeypatch.setattr(video, "MAX_PIXELS", 1000)
    with pytest.raises(OmniError, match="48 x 32, past the limit"):
        VideoFile("clip", movie(1)).timing()
    monkeypatch.setattr(containers, "MAX_SECONDS", 1)
    with pytest.raises(OmniError, match="limit of 1 seconds"):
        AudioFile("sound", recording([tone(2)])).samples(16000)


@pytest.mark.parametrize(("form", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("mp3", "mp3"), ("mp4", "aac")])
def test_a_long_sound_is_refused_before_it_is_decoded(monkeypatch, form, codec):
    monkeypatch.setattr(containers, "MAX_SECONDS", 1)
    monkeypatch.setattr(audio, "_resampled", None)
    with pytest.raises(OmniError, match="limit of 1 seconds"):
        AudioFile("sound", recording([tone(2)], form=form, codec=codec)).samples(16000)


def test_a_long_video_is_refused_before_its_frames_are_counted(monkeypatch):
    monkeypatch.setattr(containers, "MAX_SECONDS", 1)
    monkeypatch.setattr(video, "_packets", None)
    with pytest.raises(OmniError, match="limit of 1 seconds"):
        VideoFile("clip", movie(8, fps=4)).timing()


def test_a_header_that_overstates_the_length_is_not_believed():
    data = bytearray(recording([tone(0.5)], form="flac", codec="flac"))
    data[22:26] = (16000 * 7200).to_bytes(4)  # the number of samples
    with av.open(io.BytesIO(data)) as opened:
        assert opened.duration == 7200 * av.time_base
    assert len(AudioFile("sound", bytes(data)).samples(16000)) == 8000


def test_a_playlist_does_not_open_the_files_that_it_names():
    Path("other.mp4").write_bytes(movie(3))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with av.open("list.mp4") as plain:
        assert len(list(plain.decode(video=0))) == 3
    with pytest.raises(OmniError, match="no supported format"):
        VideoFile("list.mp4", Path("list.mp4")).timing()


def test_no_single_frame_answers_the_generated_video_task():
    answers = defaultdict(set)
    for seed in range(100):
        frames, answer = blinks(random.Random(seed))
        frames = VideoFile("clip", mp4(frames)).frames(range(8)) if seed < 10 else frames
        colors = [min(COLORS, key=lambda name: math.dist(COLORS[name], frame.getpixel((64, 64)))) for frame in frames]
        assert f"{colors[0]} and {colors[-1]}" == answer
        for place, color in enumerate(colors):
            answers[place, color].add(frozenset(colors))
    assert {len(open_answers) for open_answers in answers.values()} == {3}


@pytest.mark.parametrize(
    ("response", "reward"),
    [("Blue, red.", 1), ("red", 1 / 2), ("red green blue", 2 / 3), ("green</think>red blue", 1), ("no idea", 0)],
)
def test_only_both_colours_and_no_other_are_correct(response, reward):
    assert both_colors(response, "red and blue") == {"reward": reward, "correct": reward == 1}


def test_a_forked_process_decodes_after_its_parent_has():
    """As those of `omni check` do."""

    def decode(size):
        return next(VideoFile("clip", movie(2, size=size)).frames([1]))

    later = VideoFile("clip", movie(2, size=(320, 240)))
    assert decode((640, 480)).size == (640, 480)
    child = multiprocessing.get_context("fork").Process(target=lambda: next(later.frames([1])))
    child.start()
    child.join(60)
    child.kill()
    assert child.exitcode == 0
