"""An equal form of an answer keeps the verdict, and a change of its meaning turns it."""

import random
import unicodedata

import pytest

from omni.datamodules import rewards

MINUS = "\N{MINUS SIGN}"
DASH = "\N{EN DASH}"
SEEDS = range(3)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("8.50", "8.5"),
        (".5", "0.5"),
        ("12,400.0", "12400"),
        ("1{,}000", "1\\,000"),
        ("1,00,000", "100000"),
        ("[100,200]", "[100, 200]"),
        ("-$5", "-5"),
        ("40^{\\circ}", "40°"),
        ("40º", "40°"),
        ("x²", "x^{2}"),
        ("H₂O", "H2O"),
        ("1½", "1 1/2"),
        ("\\dfrac{\\pi}{2}", "π/2"),
        ("2\\sqrt{3}", "2√3"),
        ("x \\leq 3", "x<=3"),
        ("3 \\times 4", "3*4"),
        ("50\\%", "50 %"),
        ("5\\text{ cm}", "5cm"),
        ("٣", "3"),
        ("ﬁsh", "FISH!"),
        ("İzmir", "izmir"),
        ("U.S.A.", "USA"),
        ("Paris (France)", "paris, france"),
        ("T-shirt", "t shirt"),
        ("don\N{RIGHT SINGLE QUOTATION MARK}t", "dont"),
        ("“cat”", "cat"),
        ("घर।", "घर"),
        ("['a', 'b']", '["a","b"]'),
    ],
)
def test_equal_texts(one, other):
    for given, answer in ((one, other), (other, one)):
        assert rewards.exact_alnum(f"<answer>{given}</answer>", answer) == rewards.final_answer(given, answer) == 1


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("2²", "22"),
        ("1½", "11/2"),
        ("101₂", "1012"),
        ("1,5", "15"),
        ("1,5", "1.5"),
        ("100", "1"),
        ("007", "7"),
        ("1.2.10", "1.2.1"),
        ("Python 3.10", "Python 3.1"),
        ("(100,200)", "100200"),
        ("(3,4)", "[3,4]"),
        ("(1,-2)", "(1-2)"),
        ("3:4", "3/4"),
        ("√7", "7"),
        ("\\sqrt{2}3", "\\sqrt{23}"),
        ("\\frac{a+b}{c}", "a+b/c"),
        ("sin(x)+1", "sin(x+1)"),
        ("2-sqrt(3)", "2sqrt(3)"),
        ("±4", "4"),
        ("4!", "4"),
        ("y > 1", "y ≥ 1"),
        ("p-q", "pq"),
        ("p*q", "pq"),
        ("|y|", "y"),
        ("f'(x)", "f(x)"),
        ("5'", '5"'),
        ("F#", "F"),
        ("C++", "C"),
        ("AB-", "AB"),
        ("B+", "B"),
        ("A*", "A"),
        ("£3", "$3"),
        ("20°C", "20°F"),
        ("ano", "año"),
        ("má", "mà"),
        ("👍", "👎"),
    ],
)
def test_different_texts(one, other):
    for given, answer in ((one, other), (other, one)):
        assert rewards.exact_alnum(f"<answer>{given}</answer>", answer) == rewards.final_answer(given, answer) == 0


def number(draw):
    """A reference, the same number in another form, and a different number."""
    whole = draw.randrange(1, 10 ** draw.randint(1, 7))
    fraction = draw.choice(["", f".{draw.randint(1, 9)}", f".0{draw.randint(1, 9)}"])
    is_negative = draw.random() < 0.5

    def written(whole, is_negative):
        zeros = draw.choice(["", "00" if fraction else ".0"])
        text = draw.choice(["-", MINUS, DASH]) * is_negative + format(whole, draw.choice(["", ","])) + fraction + zeros
        return text.translate({ord("0") + digit: 0xFF10 + digit for digit in range(10) if draw.random() < 0.1})

    changed = draw.choice([(whole + 10 ** draw.randrange(3), is_negative), (whole, not is_negative)])
    return written(whole, is_negative), written(whole, is_negative), written(*changed)


def formula(draw):
    operations = [("+",), ("-", MINUS), ("*", "\N{MULTIPLICATION SIGN}", "\\times ", "\\cdot "), ("/", "÷")]
    relations = [("<",), (">",), ("≤", "\\le ", "\\leq "), ("≥", "\\ge "), ("≠", "\\neq ")]
    operator, other = draw.sample(draw.choice([operations, relations]), 2)
    left = draw.choice([("x",), ("x²", "x^2", "x^{2}"), ("√x", "\\sqrt{x}"), ("πx", "\\pi x")])
    right = str(draw.randint(2, 99))

    def written(operator):
        return draw.choice(["", " "]).join([draw.choice(left), draw.choice(operator), right])

    return written(operator), written(operator), written(other)


def word(draw):
    scripts = [("कमलनर", "ािीुूेो"), ("กปมนล", "\u0e48\u0e49\u0e34\u0e35"), ("கமலப", "ாிீு"), ("aeou", "\u0300\u0301\u0303")]
    letters, marks = draw.choice(scripts)
    first, *rest = draw.choices(letters, k=draw.randint(3, 5))
    mark, other = draw.sample([*marks, ""], 2)

    def written(mark):
        text = unicodedata.normalize(draw.choice(["NFC", "NFD"]), first + mark + "".join(rest))
        return draw.choice([text, text.upper(), f"\\text{{{text}}}"])

    return written(mark), written(mark), written(other)


TAGS = ["<answer>%s</answer>", "<answer> **%s**. </answer>", "<answer>$\\boxed{%s}$</answer>"]
BOXES = ["\\boxed{%s}", "So $\\boxed{ %s }$.", "<|begin_of_box|>%s<|end_of_box|>"]
EVERY_FORM = [*TAGS, *BOXES, "%s", "$%s$", "Add 2 and 3.\n#### %s", "The answer is %s.", "**Final Answer:** %s"]
FORMS = {
    "exact_alnum": TAGS,
    "final_answer": EVERY_FORM,
    "first_match": EVERY_FORM[:8],
    "math_expr": TAGS,
    "math_verify": EVERY_FORM,
    "geo3k": BOXES,
}


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", [*FORMS, "multiple_choice"])
def test_an_equal_form_keeps_the_verdict_and_a_change_turns_it(name, seed):
    draw = random.Random(f"{name} {seed}")
    for _ in range(12 if name in ("math_expr", "math_verify", "geo3k") else 150):
        answer, equal, changed = (number if name == "first_match" else draw.choice([number, formula, word]))(draw)
        reference = draw.choice(["%s", "It takes 2 steps.\n#### %s", "<answer>%s</answer>"]) % answer
        options = {"options": [changed, answer], "forms": "any"} if name == "multiple_choice" else {}
        for given, is_right in ((equal, True), (changed, False)):
            thinking = draw.choice(["", f"<think><answer>\\boxed{{{changed if is_right else equal}}}</answer></think>"])
            response = thinking + draw.choice(FORMS.get(name, EVERY_FORM)) % given
            result = getattr(rewards, name)(response, reference, **options)
            assert (result["correct"] if name == "geo3k" else result) == is_right, (response, reference)
