"""`zoom`, `watch` and `listen` give the very pixels, frames and samples that were asked for."""

import base64
import math
import pickle
import re
from concurrent.futures import ThreadPoolExecutor

import numpy
import PIL.Image
import pytest

from omni.datamodules import DatasetSettings
from omni.datamodules.media.audio import AudioFile
from omni.datamodules.media.images import ImageFile
from omni.datamodules.media.video import VideoFile, VideoFrames
from omni.datamodules.sources import open_source
from omni.datamodules.tools.builtin.senses import listen, watch, zoom
from omni.datamodules.tools.provider import ToolError
from omni.modules import OmniError, PolicySettings
from omni.modules.families.loading import load_family
from omni.modules.types.prompts import Message
from tests.datamodules.samples import serving, write, write_parquet
from tests.helpers import encoded_image, picture, prompt, write_jsonl
from tests.recordings import movie, number_of, recording, sound, tone, video

NOISE = numpy.random.default_rng(0).integers(0, 256, (400, 500, 3), dtype=numpy.uint8)
IMAGE = ImageFile("noise", encoded_image(PIL.Image.fromarray(NOISE), "BMP"))
TONE = tone(3)
CLIP = movie(30, 10, sound=TONE)


def row(*parts):
    return prompt((Message("user", (*parts, "What?")),))


def numbers(stretch):
    return [number_of(frame) for frame in stretch.frames(range(stretch.timing()[0]))]


@pytest.mark.parametrize(
    ("box", "expected"),
    [
        ([100, 250, 600, 500], NOISE[100:200, 50:300]),
        ([101, 251, 599.5, 499], NOISE[100:200, 50:300]),
        ([-50, 500, 10**400, 1e9], NOISE[200:]),
    ],
)
def test_zoom_gives_the_original_pixels_that_the_box_touches(box, expected):
    crop = zoom(row(picture(), IMAGE), box, image_index=1)
    assert numpy.array_equal(crop.load(), expected)
    assert crop.size() == expected.shape[1::-1]


def test_zoom_takes_its_box_on_the_upright_image():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    turned = ImageFile("photo", encoded_image(PIL.Image.fromarray(NOISE), exif=exif))
    assert numpy.array_equal(zoom(row(turned), [0, 0, 500, 200]).load(), numpy.rot90(NOISE, -1)[:100, :200])


def test_a_tiny_region_is_enlarged_and_a_strip_is_padded():
    dot = zoom(row(IMAGE), [999.9999999999, 0, 1000, 1e-9], min_side=100)
    assert dot.load().getcolors() == [(100 * 100, tuple(NOISE[0, -1]))]
    with pytest.raises(OmniError, match="`min_side` of zoom"):
        zoom(row(IMAGE), [0, 0, 9, 9], min_side="large")
    strip = numpy.asarray(zoom(row(IMAGE), [0, 0, 1000, 5]).load())
    assert strip.shape == (32, 500, 3)
    assert numpy.array_equal(strip[15:17], NOISE[:2])


@pytest.mark.parametrize("kind", ["omni", "v2-dense", "smolvlm2", "qwen3-vl"])
def test_processors_take_the_thinnest_strips(checkpoint, kind):
    family = load_family(checkpoint(kind), PolicySettings())
    wide = row(picture(size=(7000, 40)))
    for crop in (zoom(wide, [0, 0, 1000, 1]), zoom(wide, [0, 0, 0.01, 1000])):
        assert crop.load().size == crop.size()
        assert family.process_image(crop.load(), None).text


def test_a_groups_calls_decode_each_original_once_and_digests_none(monkeypatch):
    decoded = []
    for owner, name in ((ImageFile, "load"), (AudioFile, "samples")):
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, read=original: decoded.append(given[0].kind) or read(*given))
    asked = row(picture(7123), sound(1, pitch=712))
    crops = [zoom(asked, [number * 100, 0, 900, 900]) for number in range(8)]
    assert len({crop.digest() for crop in crops}) == 8
    assert not decoded
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda crop: (crop.load(), listen(asked, 0, 0.5)[1].samples(16000)), crops))
    assert sorted(decoded) == ["audio", "image"]


def test_digests_are_equal_for_equal_clamped_requests_on_equal_content():
    def digests(start, end, data=CLIP, image=IMAGE):
        asked = row(image, VideoFile(f"named {start}", data, use_sound=True))
        stretch = watch(asked, start, end)
        views = (zoom(asked, [start, 0, 900, end * 300]), stretch, stretch.sound, listen(asked, start, end)[1])
        return {view.digest() for view in views}

    assert digests(0, 4) == digests(-1.5, 99.0)
    assert digests(0, 4).isdisjoint(digests(0, 2))
    assert digests(0, 4).isdisjoint(digests(0, 4, movie(31, 10, sound=TONE), picture(size=(500, 400))))


@pytest.mark.parametrize(
    ("start", "end", "expected"),
    [(1, 1.5, range(10, 15)), (0.1 + 0.2, 0.51, range(3, 6)), (2.75, 99, [28, 29]), (1.01, 1.02, [10]), (-1, 0.1, [0])],
)
def test_watch_gives_the_frames_of_the_stretch(start, end, expected):
    stretch = watch(row(video(), VideoFile("clip", CLIP)), start, end, video_index=1)
    assert numbers(stretch) == list(expected)
    assert list(stretch.times()) == [number / 10 for number in expected]
    assert stretch.sound is None


@pytest.mark.parametrize("form", ["mp4", "matroska", "mpegts"])
def test_watch_goes_by_each_frames_own_time(form):
    clip = VideoFile("screen", movie(20, 10, form, times=[*range(10), *range(10, 110, 10)]))
    stretch = watch(row(clip), 4, 7)
    assert (numbers(stretch), list(stretch.times())) == ([13, 14, 15], [4, 5, 6])


def test_watch_takes_extracted_frames_at_their_full_size():
    frames = VideoFrames("frames", [picture(), picture(), IMAGE, picture()], fps=2)
    (frame,) = watch(row(frames), 1, 1.5).frames([0])
    assert numpy.array_equal(frame, NOISE)


def test_the_model_reads_the_times_of_the_whole_video(checkpoint):
    """At 30 frames a second, counting in whole milliseconds would say 61.38 for 62."""
    stretch = watch(row(video(1950, options={"preset": "ultrafast"})), 62, 64.01)
    omni, smol = (load_family(checkpoint(kind), PolicySettings(video_frames=4)) for kind in ("omni", "smolvlm2"))
    assert re.findall(r"at ([\d.]+) seconds", omni.process_video(stretch).text) == ["62.00", "62.67", "63.33", "64.00"]
    assert re.findall(r"\d+(?::\d+)+", smol.process_video(stretch).text) == [
        "0:01:05",
        "01:02",
        "01:02",
        "01:03",
        "01:04",
    ]


def test_watch_brings_the_sound_of_the_stretch_if_the_video_is_heard():
    clip = VideoFile("clip", movie(50, 10, sound=TONE), use_sound=True)
    assert numpy.array_equal(watch(row(clip), 1, 2.5).sound.samples(16000), clip.sound.samples(16000)[16000:40000])
    assert watch(row(clip), 4, 5).sound.samples(16000).tolist() == [0] * 16000  # the track has ended


@pytest.mark.parametrize(
    ("start", "end", "text", "first", "last"),
    [(0.2, 0.3, "0.2 to 0.3", 3200, 4800), (-1, 1.2345, "0 to 1.234", 0, 19752), (2, 60, "2 to 3", 32000, 48000)],
)
def test_listen_gives_the_very_samples_and_says_which(start, end, text, first, last):
    said, stretch = listen(row(sound(), AudioFile("tone", recording([TONE]))), start, end, sound_index=1)
    assert said == f"The sound from {text} seconds:"
    assert numpy.array_equal(stretch.samples(16000), TONE[first:last])


@pytest.mark.parametrize("use_sound", [True, False])
def test_listen_plays_a_videos_track(use_sound):
    stretch = listen(row(video(), VideoFile("clip", CLIP, use_sound=use_sound)), 1, 2)[1]
    assert numpy.array_equal(stretch.samples(16000), AudioFile("track", CLIP).samples(16000)[16000:32000])


@pytest.mark.parametrize(
    ("tool", "arguments", "message"),
    [
        (zoom, [[0, 0, 10]], "four numbers"),
        (zoom, [[0, 0, 10, math.nan]], "four numbers"),
        (zoom, [[10, 0, 10, 10]], "is empty"),
        (zoom, [[0, 20, 10, 10]], "is empty"),
        (zoom, [[1000, 0, 1200, 10]], "outside the image, whose coordinates run from 0 to 1000"),
        (zoom, [[0, 0, 10, 10], -1], "image_index must be 0"),
        (watch, [2, 1], "is empty"),
        (watch, [math.nan, 1], "must be numbers"),
        (watch, [3, 4], "outside the video, which runs from 0 to 3 seconds"),
        (watch, [0, 1, 1], "video_index must be 0"),
        (listen, [-2, 0], "outside the sound, which runs from 0 to 0.5 seconds"),
        (listen, [0.45, 9], "at least 0.1 seconds"),
        (listen, [0, 1, 2], "sound_index must be from 0 to 1"),
    ],
)
def test_the_models_mistakes_are_told_to_it(tool, arguments, message):
    with pytest.raises(ToolError, match=message):
        tool(row(IMAGE, VideoFile("clip", CLIP), sound()), *arguments)


def test_a_row_without_such_media_is_the_models_mistake():
    for call in (
        lambda: zoom(row(video()), [0, 0, 9, 9]),
        lambda: watch(row(), 0, 1),
        lambda: listen(row(video()), 0, 1),
    ):
        with pytest.raises(ToolError, match=r"There is no \w+ in this conversation"):
            call()


MEDIA = {"images": IMAGE._data, "videos": CLIP, "audios": recording([TONE])}
ROW = {"question": "What?", "answer": "1", "use_audio_in_video": True}


@pytest.mark.parametrize("origin", ["file", "parquet", "base64", "url", "python", "builtin"])
def test_views_on_media_of_any_origin_travel_between_ranks(origin, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serving(lambda request: request.reply(MEDIA[request.path[1:]])) as address:
        asked = row(*_media_from(origin, address))
        views = [(zoom(asked, [0, 0, 500, 500]), watch(asked, 0.5, 1), listen(asked, 0.5, 1)[1]) for _ in range(8)]
        packed = pickle.dumps(views)
    assert len(packed) < 4000 + (0 if origin == "file" else 1.1 * sum(map(len, MEDIA.values())))
    ours, theirs = views[0], pickle.loads(packed)[0]
    assert [view.digest() for view in theirs] == [view.digest() for view in ours]
    assert theirs[0]._whole.load() == ours[0]._whole.load()
    assert list(theirs[1].frames([0, 1])) == list(ours[1].frames([0, 1]))
    assert numpy.array_equal(theirs[2]._whole.samples(8000), ours[2]._whole.samples(8000))


def _media_from(origin, address):
    if origin == "builtin":
        return [_first_row(f"builtin:{name}").messages[0].parts[0] for name in ("colors", "blinks", "beeps")]
    cell = {
        "file": lambda name: write(name, MEDIA[name]).name,
        "parquet": lambda name: {"bytes": MEDIA[name]},
        "base64": lambda name: f"data:;base64,{base64.b64encode(MEDIA[name]).decode()}",
        "url": lambda name: f"{address}/{name}",
        "python": lambda name: IMAGE.load() if name == "images" else MEDIA[name],
    }[origin]
    rows = [ROW | {name: [cell(name)] for name in MEDIA}]
    if origin != "python":
        rows = str(write_parquet("rows.parquet", rows) if origin == "parquet" else write_jsonl("rows.jsonl", rows))
    return _first_row(rows).messages[0].parts[:3]


def _first_row(path):
    return open_source("test", DatasetSettings(path), "train", allow_urls=True).draw(0)
