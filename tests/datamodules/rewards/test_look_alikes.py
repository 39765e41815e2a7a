"""Answers that look right and are wrong, and answers that look different and are right."""

import pytest

from omni.datamodules import rewards

OPTIONS = ["salt", "sand", "snow", "soot"]


@pytest.mark.parametrize(
    ("given", "answer", "reward"),
    [
        ("1.6\\times10^{-19}", "3.2\\times10^{-19}", 0),
        ("q = 0.0000001", "0.0000002", 0),
        ("0.0000001", "0", 0),
        ("10^{-7}", "0.0000001", 1),
        ("\\pi r^2", "\\pi r^2 h", 0),
        ("x+2m", "x+2", 0),
        ("2ab", "2", 0),
        ("3", "3t", 0),
        ("2ab", "2ba", 1),
        ("2\\sqrt3 cm", "2\\sqrt3", 1),
        ("12", "12 cm²", 1),
        ("2", "2 x", 0),
        ("1 2", "3", 0),
        ("10\\,000", "10000", 1),
        ("€5", "5", 1),
        ("1.5e-3", "0.0015", 1),
        ("-1+2e", "2e-1", 1),
        ("2*pi", "2\\pi", 1),
        ("2**3", "8", 1),
        ("sin x", "\\sin x", 1),
    ],
)
def test_mathematics(given, answer, reward):
    assert rewards.math_expr(f"<answer>{given}</answer>", answer) == reward
    assert rewards.math_verify(f"\\boxed{{{given}}}", answer) == reward


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("Half of 24 is 12.", 1),
        ("The area is 12 m².", 1),
        ("**Answer:** After 2 months she has **12** clips.", 1),
        ("所以她有12个。", 1),
        ("<ANSWER>12</ANSWER>", 1),
        ("[ANSWER]12[/ANSWER]", 1),
        ('```json\n{"answer": 12}\n```', 1),
        ("The answer is 12.\nOr, put differently, a dozen.", 1),
        ("Half of 12 is 6.", 0),
        ("The answer is not 12.", 0),
        ("It is 11 or 12.", 0),
        ("The answer is 12. Or maybe 13.", 0),
        ("The answer is 12. Wait, no, it is 13.", 0),
        ("Answer: 12\nor 13", 0),
        ("\\boxed{11} \\text{ or } \\boxed{12}", 0),
        ("\\boxed{11} or maybe \\boxed{12}", 0),
        ("<THINK>\\boxed{12}", 0),
    ],
)
def test_a_number_in_a_reply(response, reward):
    assert rewards.final_answer(response, "12") == rewards.math_verify(response, "12") == reward


@pytest.mark.parametrize(
    ("response", "answer", "reward"),
    [
        ("不到5", "5", 0),
        ("5 Millionen", "5", 0),
        ("5 hundredths", "5", 0),
        ("x is 3 and y is 5.", "5", 0),
        ("ジョン・スミス", "ジョン スミス", 1),
        ("约翰·史密斯", "约翰史密斯", 1),
        ("نعم؟", "نعم", 1),
        ("٣\N{ARABIC DECIMAL SEPARATOR}٢", "3.2", 1),
        ("5~\\text{cm}", "5 cm", 1),
        ("{\\bf Paris}", "Paris", 1),
        ("72", "Add.\nFinal Answer: The final answer is $72$. I hope it is correct.", 1),
        ("St", "The answer is St. Louis in Missouri.", 0),
        ('{\n"sure": 1,\n"answer": "a"\n}', '{\n"sure": 0,\n"answer": "a"\n}', 0),
    ],
)
def test_texts(response, answer, reward):
    assert rewards.final_answer(response, answer) == reward


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        *((f"\\boxed{{{letter}}}", 1) for letter in ("\\underline{C}", "\\mathbb{C}", "\\bf C", "【C】", "<C>")),
        ('It is cold.\n"answer": "C"', 1),
        ("Answer - C", 1),
        ("C. snow\n\nThe correct answer is C because it is cold.", 1),
        ("C. snow\n\nThe correct answer is D.", 0),
        ("Answer: C\nOr D", 0),
    ],
)
def test_a_letter(response, reward):
    assert rewards.multiple_choice(response, "C", OPTIONS) == reward
    assert rewards.final_answer(response, "C", row={"options": OPTIONS}) == reward
