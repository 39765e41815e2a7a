"""Options as data sets write them, and choices as models write them."""

import numpy
import pytest

from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.rewards.choices import read_options

ROW = {"options": ["30", "60", "90", "none of them"]}


@pytest.mark.parametrize(
    "options",
    [
        "['milk', 'water']",
        "['milk' 'water']",
        numpy.array(["milk", "water"]),
        {"label": ["A", "B"], "text": ["milk", "water"]},
        "{'text': array(['milk', 'water'], dtype=object), 'label': array(['A', 'B'], dtype=object)}",
        [{"label": "A", "text": "milk"}, {"label": "B", "text": "water"}],
        [{"key": "a", "value": "milk"}, {"key": "b", "value": "water"}],
        ["A. milk", "(B) water"],
        "A. milk\nB. water",
        "a ) milk , b ) water",
    ],
)
def test_options_are_read_in_every_shape(options):
    assert read_options(options) == {"A": "milk", "B": "water"}


def test_only_a_label_in_its_place_is_taken_for_one():
    assert read_options(["E. coli", "B. subtilis"]) == {"A": "E. coli", "B": "B. subtilis"}
    assert read_options({"label": ["1", "2"], "text": ["milk", "water"]}) == {"1": "milk", "2": "water"}


@pytest.mark.parametrize("options", [3, "milk|water", "['milk'", {"label": ["A"], "text": []}, [{"A": 1}, {"A": 2}]])
def test_unreadable_options_are_refused(options):
    with pytest.raises(ValueError, match=r"option|literal|zip"):
        read_options(options)


MARKED = [
    "B",
    " B.",
    "(B)",
    "**B**",
    "B. 60",
    "(B) 60",
    "B: 60\n\nThe angles add up to 180.",
    "The angles add up to 180.\nB",
    "A. 30 is too small.\nC. 90 is too large.\n\nB",
    "The correct option is:\n\n**B. 60**",
    "Option B",
    "Answer: B",
    "Answer: B, because A is too small.",
    "**Answer:** (B) 60",
    "<answer>B</answer>",
    "\\boxed{\\textbf{B}}",
    "\\boxed{\\textbf{(B)}\\ 60}",
    "$\\mathrm{B}$",
]
LOOSE = ["The answer is B.", "So option B fits best.", "b", "\\boxed{b}"]


@pytest.mark.parametrize("response", MARKED + LOOSE)
def test_a_letter_is_read_with_or_without_options(response):
    for answer, reward in (("B", 1), ("A", 0), ("C", 0)):
        assert rewards.final_answer(response, answer) == reward
        assert rewards.final_answer(response, answer, row=ROW) == reward
        assert rewards.multiple_choice(response, answer, row=ROW, forms="any") == reward
        assert rewards.multiple_choice(response, answer, row=ROW) == reward * (response in MARKED)
    assert rewards.final_answer(response, "60", row=ROW).extracted == "B"
    assert rewards.final_answer(response, "60", row=ROW) == 1


@pytest.mark.parametrize("response", ["60", "60.0", "\\boxed{60^\\circ}", "So the angle is 60 degrees."])
def test_the_text_of_an_option_picks_it(response):
    grade = WeightedRewards([RewardSettings("final_answer")]).grade
    assert [grade(response, answer, ROW).correct for answer in ("B", "60", "A", "30")] == [True, True, False, False]


@pytest.mark.parametrize(
    "response",
    [
        "A or B",
        "A/B",
        "AB",
        "Answer: A, B",
        "Answer: B. or A.",
        "The answer is (A) or (B).",
        "A. 30 B. 60",
        "A. 30\nB. 60",
        "A\nB",
        "B. 30",
        "B. 60 or 30",
        "A triangle has three angles.",
        "It is not option B.",
    ],
)
def test_a_hedge_picks_nothing(response):
    assert [rewards.final_answer(response, answer, row=ROW) for answer in "AB"] == [0, 0]


@pytest.mark.parametrize("answer", ["AC", "A, C", "C and A", '["A", "C"]'])
def test_several_letters_mean_all_of_them(answer):
    responses = ("A, C", "\\boxed{CA}", "Answer: A and C", "A. 30, C. 90", "A", "A or C", "ABC")
    for reward in (rewards.final_answer, rewards.multiple_choice):
        assert [reward(response, answer, row=ROW) for response in responses] == [1, 1, 1, 1, 0, 0, 0]


def test_options_that_look_like_labels_or_like_each_other():
    def picked(response, options):
        return rewards.final_answer(response, "A", row={"options": options}).extracted

    assert picked("A", ["B", "A"]) == "A"
    assert picked("AB", ["BC", "CD", "AB"]) == "C"
    assert picked("aa", ["AA", "Aa", "aa"]) == "C"
    digits = {"options": {"label": ["1", "2"], "text": ["milk", "water"]}}
    assert [rewards.final_answer(text, "2", row=digits) for text in ("2", "2. water", "water", "1")] == [1, 1, 1, 0]


def test_a_column_of_another_meaning_leaves_the_answer_a_text():
    assert rewards.final_answer("Paris", "Paris", row={"options": "verbose"}) == 1


def test_multiple_choice_can_insist_on_a_box():
    verdicts = [rewards.multiple_choice(text, "B", "AB", forms="box") for text in ("\\boxed{B}", "Answer: B")]
    assert [(verdict, verdict.extracted) for verdict in verdicts] == [(1, "B"), (0, "")]
    with pytest.raises(ValueError, match="box, marked, any"):
        rewards.multiple_choice("B", "B", "AB", forms="all")
