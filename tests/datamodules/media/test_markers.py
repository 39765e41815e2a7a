import pytest

from omni.datamodules.media.markers import interleave
from omni.modules import OmniError


class Numbered(int):
    """Stands in for an image, and equals its number."""

    kind = "image"


def images(count):
    return [Numbered(number) for number in range(count)]


@pytest.mark.parametrize(
    ("text", "count", "parts"),
    [
        ("<image>\nWhat?", 1, (0, "\nWhat?")),
        ("A. <image> B. <image>", 2, ("A. ", 0, " B. ", 1)),
        ("<image_1> or <image_2>?", 2, (0, " or ", 1, "?")),
        ("<image_2> or <image_1>?", 2, (1, " or ", 0, "?")),
        ("<image_0> or <image_1>?", 2, (0, " or ", 1, "?")),
        ("<image><image_1> cat <image><image_2> dog", 2, (0, " cat ", 1, " dog")),
        ("<image><image_1><image><image_2>Is <image_2> red?", 2, (0, 1, "Is image 2 red?")),
        ("<image_1> Is <image_1> red?", 1, (0, " Is image 1 red?")),
        ("<image> and <image_2>", 2, (0, " and ", 1)),
        ("How many?", 3, (0, 1, 2, "How many?")),
        ("No pictures {here}", 0, ("No pictures {here}",)),
    ],
)
def test_images_go_where_the_text_marks_them(text, count, parts):
    (message,) = interleave([("user", text)], images(count))
    assert message.parts == parts


def test_markers_run_across_turns_and_unmarked_images_skip_the_system_turn():
    marked = interleave([("user", "<image>"), ("assistant", "A cat."), ("user", "And <image>?")], images(2))
    assert [message.parts for message in marked] == [(0,), ("A cat.",), ("And ", 1, "?")]
    unmarked = interleave([("system", "Be brief."), ("user", "What?")], images(1))
    assert [message.parts for message in unmarked] == [("Be brief.",), (0, "What?")]


@pytest.mark.parametrize(("text", "count"), [("<image>", 0), ("<image> <image>", 1), ("<image>", 2)])
def test_a_mismatch_is_an_error(text, count):
    with pytest.raises(OmniError, match=f"the row has {count} images"):
        interleave([("user", text)], images(count))
