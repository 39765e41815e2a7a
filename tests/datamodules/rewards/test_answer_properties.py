"""What the answer parsers must do for any text. The inputs are random, from fixed seeds."""

import itertools
import math
import random
import string

import pytest

from omni.datamodules import rewards
from omni.datamodules.rewards import answers

SCRAPS = [
    *"{}[](),.:-+/ \n019ABxé\\",
    "\\boxed{",
    "\\text{",
    "<answer>",
    "</answer>",
    "<think>",
    "</think>",
    "nan",
    "1e308",
]
PLAIN = [scrap for scrap in SCRAPS if not {*"{}<"} & {*scrap}]


@pytest.fixture(params=range(3))
def draws(request):
    return itertools.repeat(random.Random(request.param), 500)


def noise(draw, scraps=SCRAPS):
    return "".join(draw.choices(scraps, k=draw.randrange(12)))


def nested(draw, depth=3):
    inner = "".join(f"{{{nested(draw, depth - 1)}}}" for _ in range(draw.randrange(3) if depth else 0))
    return noise(draw, PLAIN) + inner


def test_the_last_complete_block_is_found_whatever_precedes_it(draws):
    for draw in draws:
        inside, unfinished = noise(draw, PLAIN), draw.choice(["", "<answer>"]) + noise(draw, PLAIN)
        assert answers.last_block(f"{noise(draw)}<answer>{inside}</answer>{unfinished}", "answer") == inside


def test_the_last_box_is_found_with_its_braces_unless_it_is_open(draws):
    for draw in draws:
        before, inside = noise(draw), nested(draw)
        assert answers.last_box(f"{before}\\boxed{{{inside}}}{nested(draw)}}}") == inside
        assert answers.last_box(f"{before}\\boxed{{{inside}") is None


def test_wrappers_come_off_only_if_they_enclose_everything(draws):
    for draw in draws:
        text = inside = nested(draw)
        for _ in range(draw.randint(1, 3)):
            text = draw.choice(["\\boxed{%s}", " \\text{%s} "]) % text
        assert answers.unwrapped(text) == inside.strip()
        assert answers.unwrapped(text + text) == (text + text).strip()


def test_numbers_match_only_themselves_however_they_are_dressed(draws):
    numbers = [sign + digits for sign in ("", "-") for digits in ("12", "1.2", "1/2", ".12", "1 2", "120", "21")]
    for draw in draws:
        given, expected = draw.choices(numbers, k=2)
        dressed = draw.choice(["%s", " %s.", "**%s**", "(%s)", "$%s$\n"]) % given
        assert answers.same_text(dressed, expected) == answers.same_text(expected, dressed) == (given == expected)


def test_a_hedge_never_scores(draws):
    for draw in draws:
        options = string.ascii_uppercase[: draw.randint(2, 10)]
        first, second = draw.sample(options, 2)
        label = draw.choice(["%s", "%s)", "%s.", "%s:"])
        hedge = label % first + draw.choice([" ", " or ", ", ", "/", " and "]) + label % second
        for answer in (first, second):
            assert rewards.multiple_choice(f"\\boxed{{{label % first}}}", answer, options) == (answer == first)
            assert rewards.multiple_choice(f"\\boxed{{{hedge}}}", answer, options) == 0


def test_giou_agrees_with_counting_cells_at_any_scale(draws):
    def cells(left, top, right, bottom):
        return set(itertools.product(range(left, right), range(top, bottom)))

    for draw in draws:
        xs, ys = ([sorted(draw.sample(range(-4, 6), 2)) for _ in range(2)] for _ in range(2))
        boxes = [(x[0], y[0], x[1], y[1]) for x, y in zip(xs, ys, strict=True)]
        one, other = (cells(*box) for box in boxes)
        hull = math.prod(max(axis) - min(axis) + 1 for axis in zip(*one | other, strict=True))
        giou = len(one & other) / len(one | other) - (hull - len(one | other)) / hull
        scale = 10.0 ** draw.randint(-6, 6)
        given, expected = ([scale * value for value in box] for box in boxes)
        assert rewards.bbox_giou(f"<answer>{given}</answer>", str(expected))["reward"] == pytest.approx(giou, abs=1e-9)


def test_no_response_raises_or_leaves_the_range(draws):
    extremes = ["0", "1", "-1", "1e308", "-1e308", "1e-320", "nan", "inf", "1e200"]
    for draw in draws:
        text, other = noise(draw) + noise(draw), noise(draw)
        for reward in (rewards.exact_alnum, rewards.final_answer, rewards.first_match):
            assert reward(text, other) in (0, 1)
        assert rewards.multiple_choice(text, "A", "AB") in (0, 1)
        assert 0 <= rewards.code_jaccard(text, other)["reward"] == rewards.code_jaccard(other, text)["reward"] <= 1
        box = ",".join(draw.choices(extremes, k=4))
        assert -1 <= rewards.bbox_giou(f"{text}<answer>{box}</answer>", "0,0,1,1")["reward"] <= 1
