"""What the model reads of whatever a tool returns."""

import base64
import io
import pickle
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy
import PIL.Image
import pytest
import torch

from omni.datamodules.tools.results import part_of_bytes, parts_of
from omni.modules import OmniError
from tests.helpers import encoded_image, picture
from tests.recordings import movie, number_of, painted, recording, tone

PIXELS = numpy.asarray(picture().load())
IMAGE = PIL.Image.fromarray(PIXELS)
PNG = encoded_image(IMAGE)
BASE64 = base64.b64encode(PNG).decode()
TONE = tone(0.25)


@dataclass
class Observation:
    screen: object
    lives: int


def shown(value):
    return [part if isinstance(part, str) else part.kind for part in parts_of(value)]


def only(value):
    """The one part of a result, as another rank gets it."""
    (part,) = pickle.loads(pickle.dumps(parts_of(value)))
    return part


def written(name, data):
    Path(name).write_bytes(data)
    return Path(name)


@pytest.mark.parametrize(
    "value",
    [
        *(" a\n", 3, 2.5, True, None, [], [1, "a"], ["a", "b"], (1, 2), {"a": [None]}, b"plain words"),
        *({"type": "image", "id": 3}, [{"type": "text", "text": "a", "score": 1}], Path("notes.txt")),
        {"stdout": repr(IMAGE)},
        *(numpy.arange(4.0), numpy.eye(3, dtype=numpy.uint8), numpy.zeros((3, 3, 3), int), numpy.int64(3)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_without_media_reads_as_python_prints_it(value):
    assert parts_of(value) == (str(value),)


def test_a_text_is_never_taken_for_a_file():
    name = str(written("a.png", PNG))
    assert parts_of(name) == (name,)
    assert shown([name, BASE64, IMAGE]) == [f"{name}\n{BASE64}", "image"]


@pytest.mark.parametrize(
    "make",
    [
        lambda: IMAGE,
        lambda: IMAGE.convert("RGBA"),
        lambda: PIXELS,
        lambda: PIXELS / 255,
        lambda: PIXELS.astype(int),
        lambda: torch.tensor(PIXELS / 255, requires_grad=True).permute(2, 0, 1),
        lambda: PNG,
        lambda: io.BytesIO(PNG),
        lambda: written("a.png", PNG),
        lambda: written("no suffix", PNG),
        lambda: picture(),
        lambda: [{"type": "image", "image": IMAGE}],
        lambda: {"type": "image", "image": PIXELS, "text": None},
        lambda: [{"type": "image", "path": str(written("a.png", PNG))}],
        lambda: [{"type": "image", "data": BASE64, "mimeType": "image/png"}],
        lambda: [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BASE64}"}}],
    ],
)
def test_an_image_in_any_form_keeps_its_pixels(make):
    assert numpy.array_equal(only(make()).load(), PIXELS)


def test_a_grey_screen_is_an_image():
    assert numpy.array_equal(only(PIXELS[..., 0]).load(), PIXELS[..., [0, 0, 0]])


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}], ["a", "b"]),
        ([{"type": "image", "image": IMAGE}, {"type": "text", "text": "b"}], ["image", "b"]),
        (("a", IMAGE, 3, 4, [PIXELS, {"b": 1}]), ["a", "image", "3\n4", "image", "{'b': 1}"]),
        ({"image": PIXELS, "mission": "go"}, ["image: ", "image", "\nmission: ", "go"]),
        (Observation(IMAGE, 3), ["screen: ", "image", "\nlives: ", "3"]),
    ],
)
def test_texts_and_media_keep_their_order(value, expected):
    assert shown(value) == expected


@pytest.mark.parametrize(
    ("make", "fps"),
    [
        (lambda: [{"type": "video", "video": [painted(n) for n in range(3)], "fps": 2}], 2),
        (lambda: [{"type": "video", "video": [PIL.Image.fromarray(painted(n)) for n in range(3)]}], 1),
        (lambda: numpy.stack([painted(n) for n in range(3)]), 1),
        (lambda: [{"type": "video", "video": movie(3, 5)}], 5),
        (lambda: written("a.mp4", movie(3, 5)), 5),
    ],
)
def test_a_video_in_any_form_keeps_its_frames_and_their_rate(make, fps):
    video = only(make())
    assert video.timing() == (3, fps)
    assert list(map(number_of, video.frames(range(3)))) == [0, 1, 2]


def test_a_video_is_heard_only_if_its_block_says_so():
    block = {"type": "video", "video": movie(3, sound=TONE)}
    assert only(block).sound is None
    assert len(only(block | {"use_audio_in_video": True}).sound.samples(16000)) >= len(TONE)


@pytest.mark.parametrize(
    ("make", "tolerance"),
    [
        (lambda: [{"type": "audio", "audio": TONE, "sampling_rate": 16000}], 0),
        (lambda: [{"type": "audio", "audio": TONE.tolist(), "sample_rate": 16000.0}], 0),
        (lambda: [{"type": "audio", "audio": numpy.stack([2 * TONE, 0 * TONE], 1), "rate": 16000}], 0),
        (lambda: [{"type": "audio", "audio": numpy.rint(TONE * 2**15).astype("i2"), "rate": 16000}], 2**-16),
        (lambda: {"array": TONE, "sampling_rate": 16000, "path": None}, 0),
        (lambda: [{"type": "audio", "audio": recording([TONE])}], 0),
        (lambda: written("a.wav", recording([TONE])), 0),
    ],
)
def test_a_sound_in_any_form_keeps_its_samples(make, tolerance):
    sound = only(make())
    numpy.testing.assert_allclose(sound.samples(16000), TONE, rtol=0, atol=tolerance)
    assert len(sound.samples(8000)) == len(TONE) // 2


def test_a_tool_may_reuse_its_buffers_and_its_file():
    pixels, image, samples, file = PIXELS.copy(), IMAGE.copy(), TONE.copy(), written("a.png", PNG)
    *images, sound = parts_of([pixels, image, file, {"type": "audio", "audio": samples, "rate": 16000}])
    pixels[:] = samples[:] = 0
    image.paste("red", (0, 0, 9, 9))
    file.unlink()
    assert all(numpy.array_equal(part.load(), PIXELS) for part in images)
    assert numpy.array_equal(sound.samples(16000), TONE)


def test_equal_content_has_one_digest_and_travels_packed():
    changed = PIXELS.copy()
    changed[0, 0, 0] ^= 1
    assert only(PIXELS).digest() == only(PIL.Image.open(io.BytesIO(PNG))).digest() != only(changed).digest()
    assert len({only({"type": "audio", "audio": TONE, "rate": rate}).digest() for rate in (8000, 8000, 9000)}) == 2
    assert len(pickle.dumps(parts_of(numpy.zeros((600, 600, 3), numpy.uint8)))) < 10_000


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (SimpleNamespace(screen=IMAGE), "SimpleNamespace with an image inside"),
        ([SimpleNamespace(screen=PIXELS)], "SimpleNamespace with an image inside"),
        ({"samples": TONE}, "too long to print"),
        (PIXELS - 100.0, "Scale them to 0-255"),
        (PIXELS * numpy.nan, "Scale them to 0-255"),
        (PIL.Image.new("RGB", (0, 4)), "is empty"),
        (Path("gone.png"), "no such file"),
        ({"type": "image", "image": "x" * 5000}, "cannot be read"),
        ({"type": "image", "url": "https://example.invalid/a.png"}, "Fetch it in the tool"),
        ({"type": "image", "data": "?"}, "not valid base64"),
        ({"type": "image", "image": 3}, r"must be numbers in \[height"),
        ({"type": "audio", "audio": picture()}, "Correct its type"),
        ({"type": "audio", "audio": TONE}, "needs a `sampling_rate`"),
        ({"type": "audio", "audio": TONE * numpy.nan, "rate": 16000}, "finite numbers"),
        ({"type": "video", "video": []}, "has no frames"),
        ({"type": "video", "video": IMAGE}, "list of frames"),
        ({"type": "video", "video": [IMAGE], "fps": 0}, "frame rate above 0"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_shown_is_refused_with_the_cause(value, message):
    with pytest.raises(OmniError, match=message):
        parts_of(value)


def test_bytes_are_known_by_their_mime_type_or_else_by_their_content():
    clip = movie(2, sound=TONE)
    assert [part_of_bytes(clip, stated).kind for stated in ("audio/mp4", "video/mp4")] == ["audio", "video"]
    assert part_of_bytes(PNG, "application/octet-stream").size() == IMAGE.size
    with pytest.raises(OmniError, match="application/pdf"):
        part_of_bytes(b"%PDF-1.4", "application/pdf")
