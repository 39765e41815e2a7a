"""Images look as a person sees them, rotation and transparency included."""

import numpy
import PIL.Image
import pytest

from omni.datamodules.media import images as media
from omni.datamodules.media.images import ImageFile
from omni.modules import OmniError
from tests.helpers import encoded_image


def stored(image, kind="PNG", **options):
    return ImageFile("test.png", lambda: encoded_image(image, kind, **options))


def halves(mode, left, right):
    image = PIL.Image.new(mode, (32, 16), left)
    image.paste(PIL.Image.new(mode, (16, 16), right), (16, 0))
    return image


def palette():
    image = halves("P", 1, 0)
    image.putpalette([0, 0, 0, 0, 0, 0])
    return image


@pytest.mark.parametrize(
    ("file", "right"),
    [
        (stored(halves("RGBA", (0, 0, 0, 255), (0, 0, 0, 0))), 255),
        (stored(halves("LA", (0, 255), (0, 128))), 127),
        (stored(palette(), transparency=0), 255),
        (stored(halves("L", 0, 200)), 200),
        (stored(halves("CMYK", (0, 0, 0, 255), (0, 0, 0, 0)), "TIFF"), 255),
        (stored(halves("I;16", 0, 32768)), 128),
    ],
    ids=["transparent", "half transparent", "palette", "grey", "CMYK", "16 bits"],
)
def test_black_stays_black_and_the_rest_lies_on_white(file, right):
    pixels = numpy.asarray(file.load())
    assert pixels[8, [4, 28]].tolist() == [[0] * 3, [right] * 3]


@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("<u2", [0, 256, 20000], [0, 1, 78]),
        (">u2", [0, 32768, 65535], [0, 128, 255]),
        ("u2", [0, 2048, 4095], [0, 128, 255]),
        ("u2", [0, 512, 1000], [0, 128, 250]),
        ("i4", [0, 100, 200], [0, 100, 200]),
        ("i4", [0, 1, 5], [0, 51, 255]),
        ("i4", [-1000, 0, 3000], [0, 64, 255]),
        ("i4", [0, 2**28, 2**30], [0, 64, 255]),
        ("f4", [0, 0.5, 1], [0, 127, 255]),
        ("f4", [0, 0.21, 1.05], [0, 51, 255]),
        ("f4", [0, 0.0002, 0.001], [0, 51, 255]),
        ("f4", [numpy.nan, 0.5, numpy.inf], [0, 127, 255]),
        ("f4", [numpy.nan] * 3, [0] * 3),
        ("f4", [7] * 3, [255] * 3),
    ],
)
def test_more_than_eight_bits_give_a_visible_picture(kind, values, expected):
    file = stored(PIL.Image.fromarray(numpy.array([values], kind)), "TIFF")
    assert numpy.asarray(file.load())[0].tolist() == [[value] * 3 for value in expected]


@pytest.mark.parametrize("mode", ["LAB", "YCbCr", "CMYK", "PA"])
def test_colours_survive_other_colour_spaces(mode):
    file = stored(PIL.Image.new("RGB", (4, 4), (204, 102, 51)).convert(mode), "TIFF")
    assert file.load().getpixel((0, 0)) == pytest.approx((204, 102, 51), abs=2)


def test_exif_orientation_is_applied():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be turned a quarter clockwise, which takes the left side to the top
    file = stored(halves("RGB", "black", "white"), "JPEG", exif=exif)
    pixels = numpy.asarray(file.load())
    assert file.size() == file.load().size == (16, 32)
    assert pixels[4].max() < 10 < 245 < pixels[28].min()


@pytest.mark.parametrize("use", [ImageFile.size, ImageFile.load])
def test_too_many_pixels_are_refused(monkeypatch, use):
    monkeypatch.setattr(media, "MAX_IMAGE_PIXELS", 511)
    with pytest.raises(OmniError, match=r"test\.png has over 511 pixels"):
        use(stored(halves("L", 0, 200)))


@pytest.mark.parametrize("kept", [0, 0.6])
def test_a_broken_file_is_named(kept):
    data = encoded_image(PIL.Image.effect_noise((64, 64), 50), "JPEG")
    with pytest.raises(OmniError, match=r"cannot read the image cat\.jpg"):
        ImageFile("cat.jpg", lambda: data[: int(kept * len(data))]).load()
