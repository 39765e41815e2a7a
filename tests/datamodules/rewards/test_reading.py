"""Rewards read what models write, and references as data sets write them."""

import pytest

from omni.datamodules import RewardSettings, rewards
from omni.datamodules.grading.environment import WeightedRewards
from omni.datamodules.rewards.answers import accepted_answers, split_reasoning
from omni.datamodules.rewards.catalog import BUILT_IN

WORKED = "Each of 9 shelves holds 120 books, so there are 9*120 = <<9*120=1080>>1080 books.\n#### 1,080"


@pytest.mark.parametrize(
    ("answer", "accepted"),
    [
        (WORKED, ["1,080"]),
        ("<think>It is odd.</think><answer> no </answer>", ["no"]),
        ("<think>Of France.</think>\nParis", ["Paris"]),
        ("Halve it: $\\boxed{\\frac{1}{2}}$.", ["\\frac{1}{2}"]),
        ("Tin conducts.\n**Answer:** B", ["B"]),
        ("Answer: first add.\nThen halve.", ["Answer: first add.\nThen halve."]),
        ("#### Plan\nAdd them.", ["#### Plan\nAdd them."]),
        ('["red", "scarlet"]', ["red", "scarlet"]),
        ("['4', \"it's four\"]", ["4", "it's four"]),
        ("['a' 'b'\n 'c']", ["a", "b", "c"]),
        ('["14"]', ["14"]),
        ('[4, "four", null]', ["4", "four"]),
        *((one, [one]) for one in ("[1, 2]", "[0, 1)", "[a, b]", '["0", "0", "4", "1"]', '[["a"], ["b"]]', "[]", "")),
    ],
)
def test_a_reference_is_reduced(answer, accepted):
    assert accepted_answers(answer) == accepted


@pytest.mark.parametrize("name", ["final_answer", "exact_alnum", "math_expr", "math_verify"])
def test_any_of_several_answers_is_right_and_so_is_the_whole_list(name):
    given = ("red", "Scarlet", "['red', 'scarlet']", "blue", "red or blue")
    assert [getattr(rewards, name)(f"<answer>{text}</answer>", "['red', 'scarlet']") for text in given] == [
        1,
        1,
        1,
        0,
        0,
    ]


@pytest.mark.parametrize(
    "form",
    [
        "N",
        "N.",
        "N books",
        "**N**",
        "$N$",
        "#### N",
        "9 * 120 is what we need.\n#### N",
        "#### Step 1\nMultiply 9 by 120.\n#### Final Answer\nN",
        "\\boxed{N}",
        "\\fbox{N}",
        "So $\\boxed N$",
        "\\[\n\\boxed{\\text{N books}}\n\\]",
        "\\boxed{\\$N}",
        "<answer>N</answer>",
        "<answer>\nThe answer is $\\boxed{N}$.\n</answer>",
        "It is <|begin_of_box|>N<|end_of_box|>, from 9 shelves.",
        "The answer is N.",
        "The answer is N!",
        "The answer is $N.",
        "The answer is N books.",
        "The answer is N books on 9 shelves.",
        "The answer to the question is N, because there are 9 shelves.",
        "The final answer is $N$. I hope it is correct.",
        "The answer is:\n\\[\nN\n\\]",
        "Answer: N",
        "**Final Answer:** N",
        "**Answer: N**",
        "**Answer**: N\n\nThat is 9 times 120.",
        "Answer: There are 9 shelves.\nSo there are N books.",
        "There are 9 shelves. So she has N books.",
        "So she has 9 * 120 = N books in all.",
        "Therefore, the 9 shelves hold **N books**.",
        "Each holds 120.\n\nThus, the total is:\n\\[\nN\n\\]",
        "So she has N T-shirts. I hope this helps!",
        "A: N",
        "Maybe 5?</think>N",
    ],
)
@pytest.mark.parametrize("name", ["final_answer", "math_verify"])
def test_a_number_is_read_in_every_form(name, form):
    verdicts = [getattr(rewards, name)(form.replace("N", n), WORKED) for n in ("1080", "1,080", "1081", "-1080", "9.5")]
    assert verdicts == [1, 1, 0, 0, 0]
    assert all(verdict.extracted for verdict in verdicts)


@pytest.mark.parametrize(
    "response",
    [
        "72 or 73",
        "73 or 72",
        "72, 73",
        "73\n72",
        "The answer is 72 or 73.",
        "The answer is 72 clips or 73 clips.",
        "The answer is not 72.",
        "I don't think it is 72.",
        "Is it 72?",
        "It is more than 72.",
        "It is minus 72.",
        "It is half of 72.",
        "The answer is 72 million.",
        "The answer is 72 and a half.",
        "The answer is 72 + 1.",
        "72 = 8 * 9",
        "x = 3, y = 72",
        "x ≥ 72",
        "72x",
        "72k",
        "72\N{COMBINING OVERLINE}",
        "72²",
        "72π",
        "72/5",
        "1 72",
        "A72",
        "3:72",
        "Step 72: add them.",
        "She sold 3 clips in 72 days.",
        "She sold 72 clips in April. Then in May she",
        "\\boxed{72} or \\boxed{73}",
        "\\boxed{73} or \\boxed{72}",
        "The answer is 72.\n\\boxed{73}",
    ],
)
def test_a_number_that_is_not_the_answer_does_not_pass(response):
    assert rewards.final_answer(response, "72") == 0


@pytest.mark.parametrize(
    ("response", "answer", "reward", "extracted"),
    [
        ("There are many ways to look at this question.", "72", 0, ""),
        ("She sold 72 clips in 2 months.", "72", 0, ""),
        ("No idea.", "72", 0, ""),
        ("", "72", 0, ""),
        ("<answer></answer>", "72", 0, ""),
        ("<think>It is 72", "72", 0, ""),
        ("seven", "72", 0, "seven"),
        ("So it is 71 clips.", "72", 0, "71"),
        ("It rose by 25%.", "25", 1, "25"),
        ("It rose by 25 percent.", "25%", 1, "25%"),
        ("25", "25%", 0, "25"),
        ("The area is 12 cm².", "12", 1, "12"),
        ("France has had several capitals over the years.", "Paris", 0, ""),
        ("Lyon.", "Paris", 0, "Lyon"),
        ("It lies on the Seine, in the north.\n\n**Paris**", "Paris", 1, "Paris"),
        ("The answer is Paris. It lies on the Seine.", "Paris", 1, "Paris"),
        ("The answer is St. Louis.", "St Louis", 1, "St. Louis"),
        ("答案是北京。", "北京", 1, "北京"),
        ("Yes, there is a dog on the left.", "yes", 1, "Yes"),
        ("No, there is no dog.", "yes", 0, "No"),
        ("Yes, or no.", "yes", 0, "Yes, or no"),
    ],
)
def test_no_answer_is_not_a_wrong_answer(response, answer, reward, extracted):
    score = WeightedRewards([RewardSettings("final_answer")]).grade(response, answer)
    assert (score.reward, score.extracted) == (reward, extracted)


def is_correct(name, response, answer):
    options = {"options": "AB"} if name == "multiple_choice" else {}
    score = WeightedRewards([RewardSettings(name, options=options, workers=0)]).grade(response, answer)
    assert score.error is None
    return score.correct, score.has_no_answer


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("<think>", "</think>"), ("<thinking>", "</thinking>"), ("[THINK]", "[/THINK]"), ("◁think▷", "◁/think▷")],
)
@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - {"format", "code_jaccard"}))
def test_only_the_reply_is_graded(name, opening, closing):
    answers = {"multiple_choice": ("A", "B"), "bbox_giou": ("[0, 0, 1, 1]", "[5, 5, 6, 6]")}.get(name, ("14", "16"))
    right, wrong = (f"<answer>\\boxed{{{text}}}</answer>" for text in answers)
    assert is_correct(name, f"{opening}{wrong}{closing}{right}", answers[0]) == (True, False)
    assert is_correct(name, f"{right}{closing}{wrong}", answers[0]) == (False, False)
    assert is_correct(name, f"{opening}{right}", answers[0]) == (False, True)
    assert is_correct(name, f"{opening}{right}{closing}", answers[0]) == (False, True)


def test_format_and_words_are_not_counted_inside_the_thinking():
    assert rewards.format("<think><answer>3</answer></think>", "")["reward"] == 0.25
    assert rewards.format("<answer>3</answer><think>So.</think>", "")["reward"] == 1
    assert rewards.code_jaccard("<think>Add them.</think>return a + b", "return a + b")["reward"] == 1
    assert split_reasoning("<think>a</think>b<think>c") == ("ac", "b")


def test_the_thinking_tag_of_format_holds_for_the_other_rewards():
    parts = [RewardSettings("format", options={"think_tag": "plan"}), RewardSettings("exact_alnum")]
    grade = WeightedRewards(parts).grade
    assert grade("<plan><answer>3</answer></plan>", "3").parts == {"format": 0.25, "exact_alnum": 0}
    assert grade("<plan>So.</plan><answer>3</answer>", "3").reward == 1


def test_the_weightiest_part_gives_the_extracted_answer_and_it_is_bounded():
    parts = [RewardSettings("format", 5), RewardSettings("first_match", 1), RewardSettings("exact_alnum", 2)]
    grade = WeightedRewards(parts).grade
    assert grade("1, so <answer>3</answer>", "3").extracted == "3"
    assert grade("3", "3").has_no_answer
    assert len(grade(f"<answer>{'3' * 1000}</answer>", "3").extracted) == 200
    assert WeightedRewards(parts[:1]).grade("3", "3").extracted is None


@pytest.mark.parametrize(
    ("given", "answer", "reward"),
    [
        ("35°", "35", 1),
        ("35", "35°", 1),
        ("35 degrees", "35", 1),
        ("3√2", "3\\sqrt{2}", 1),
        ("√18", "3√2", 1),
        ("√(x+1)", "\\sqrt{1+x}", 1),
        ("√3/2", "\\frac{\\sqrt3}{2}", 1),
        ("∛27", "3", 1),
        ("2πr", "2 r \\pi", 1),
        ("2²", "4", 1),
        ("x²\N{MINUS SIGN}1", "(x-1)(x+1)", 1),
        ("10⁻³", "0.001", 1),
        ("1½", "1.5", 1),
        ("¾", "0.75", 1),
        ("3\N{MULTIPLICATION SIGN}4", "12", 1),
        ("x ≤ 3", "x \\le 3", 1),
        ("14.", "14", 1),
        ("xy", "yx", 1),
        ("abc+1", "1+cba", 1),
        ("\\log_2 8", "3", 1),
        ("\\triangle ABC", "\\triangle CAB", 1),
        ("\\begin{pmatrix} 1 \\\\ 2 \\end{pmatrix}", "\\begin{pmatrix}1\\\\2\\end{pmatrix}", 1),
        ("x ≠ 3", "x < 3", 0),
        ("Dark blue.", "dark blue", 1),
        ("12 cm²", "12", 1),
        ("2²", "22", 0),
        ("1½", "11/2", 0),
        ("3√2", "3", 0),
        ("3π", "3", 0),
        ("x ≤ 3", "x ≥ 3", 0),
        ("\N{EN DASH}6", "6", 0),
        ("dark blue", "blue dark", 0),
        ("no", "on", 0),
        ("3 cats", "3 acts", 0),
        ("दिन", "दान", 0),
        ("3 or 4", "3", 0),
        ("3 or 4", "4", 0),
    ],
)
def test_mathematics_in_unicode_and_words(given, answer, reward):
    assert rewards.math_expr(f"<answer>{given}</answer>", answer) == reward
    assert rewards.geo3k(f"\\boxed{{{given}}}", answer)["correct"] == reward
    for form in ("{}", "<answer>{}</answer>", "The answer is {}"):
        assert rewards.math_verify(form.format(given), answer) == reward


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("So the side measures 3√2 units.", "3\\sqrt{2}", 1),
        ("So the side measures 3√2 units.", "3", 0),
        ("The angle comes to 35°.", "35", 1),
        ("The roots are $\\boxed{1}$ and $\\boxed{2}$.", "2, 1", 1),
        ("The roots are $\\boxed{1}$ and $\\boxed{2}$.", "2", 0),
        ("The final answer is $16$. No: \\boxed{14}", "14", 1),
        ("The answer is $\\frac{1}{2}$ of the cake.", "0.5", 1),
    ],
)
def test_math_verify_reads_prose(response, answer, reward):
    assert rewards.math_verify(response, answer) == reward


@pytest.mark.parametrize(
    "piece",
    ["\\text{", "\\boxed{", "\\boxed{1}, ", "\\frac{1}{", "<answer>", "Answer: ", "$", "*", "111 ", "'", "(", " "],
)
def test_a_response_that_repeats_itself_is_graded(piece):
    """Work that grew with the square of the length would take minutes here, and recursion would overflow."""
    response = f"\\boxed{{{piece * 8000}B{'}' * 8000 * piece.endswith('{')}}}"
    assert rewards.multiple_choice(response, "A", "AB") == 0
    assert rewards.final_answer(response, "7") == 0
