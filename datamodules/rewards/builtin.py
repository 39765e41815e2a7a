"""The built-in rewards: `function(response, answer, **options)`. They grade the reply, never the thinking.

A reward returns a number, where 1 or more means correct, or a dict of `reward` and, if it judges that, `correct`.
Either also holds the answer that it read, as `extracted`.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

from omni.datamodules.rewards.choices import read_options
from omni.datamodules.rewards.comparison import same_text
from omni.datamodules.rewards.extraction import innermost, stated_answer, tagged_answer, without_sentences
from omni.datamodules.rewards.lenient import read_leniently
from omni.datamodules.rewards.letters import picked_by_reply, right_picks
from omni.datamodules.rewards.markup import last_block, last_box, reply_of, split_reasoning, with_usual_thinking
from omni.datamodules.rewards.maths import read_math, same_math
from omni.datamodules.rewards.rectangles import area, read_rectangle, reference_rectangle
from omni.datamodules.rewards.references import final_part, right_answers

_NUMBER = r"[-\u2212\u2013]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_CHOICE_FORMS = ("box", "marked", "any")


class Verdict(float):
    """1.0 or 0.0, which also tells the answer that was read. That is empty if there was none."""

    extracted: str

    def __new__(cls, is_right: float, extracted: str = "") -> "Verdict":
        verdict = super().__new__(cls, is_right)
        verdict.extracted = extracted
        return verdict


def format(response: str, answer: str, think_tag: str = "think", answer_tag: str = "answer") -> dict[str, Any]:
    """0.25 for a thinking block plus 0.75 for an answer block in the reply, whatever they hold."""
    thinks = last_block(response, think_tag) is not None
    answers = last_block(reply_of(with_usual_thinking(response, think_tag)), answer_tag) is not None
    return {"reward": 0.25 * thinks + 0.75 * answers}


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    """1 if the last answer block equals the answer, but for case, spacing and punctuation."""
    return _verdict(tagged_answer(reply_of(response), answer_tag), _untagged(answer, answer_tag), same_text)


def geo3k(response: str, answer: str, format_score: float = 0.1) -> dict[str, Any]:
    """The last box must equal the answer as mathematics; `format_score` of the reward is for a box after thinking."""
    box = last_box(reply_of(response))
    verdict = _verdict(innermost(box or ""), answer, same_math)
    has_format = box is not None and split_reasoning(response)[1] != response
    reward = (1 - format_score) * verdict + format_score * has_format
    return {"reward": reward, "correct": bool(verdict), "extracted": verdict.extracted}


def final_answer(response: str, answer: str, *, row: Mapping[str, Any] | None = None) -> float:
    """1 if the reply's answer, in any form, equals the answer. With the row's `options`, it reads a choice."""
    reading = read_leniently(reply_of(response), answer, (row or {}).get("options"))
    return Verdict(reading.is_right, reading.extracted)


def first_match(response: str, answer: str, pattern: str = _NUMBER, with_thinking: bool = False) -> float:
    """1 if the reply's first match of `pattern`, by default its first number, equals the answer."""
    match = re.search(pattern, response if with_thinking else split_reasoning(response)[1], re.IGNORECASE)
    return _verdict(match[0] if match else "", answer, same_text)


def math_expr(response: str, answer: str, tag: str = "answer") -> float:
    """1 if the last answer block equals the answer as mathematics."""
    return _verdict(tagged_answer(reply_of(response), tag), _untagged(answer, tag), same_math)


def math_verify(response: str, answer: str) -> float:
    """1 if the reply's stated answer, or else its last expression, equals the answer as mathematics."""
    reading = read_math(reply_of(response), right_answers(answer))
    return Verdict(reading.is_right, reading.extracted)


def multiple_choice(
    response: str, answer: str, options: Any = None, *, row: Mapping[str, Any] | None = None, forms: str = "marked"
) -> float:
    """1 if the reply picks the answer's letter, and no other option.

    `forms` is `box` for a boxed capital only, `marked` for one in tags, after "Answer:" or alone too, or `any`.
    """
    if forms not in _CHOICE_FORMS:
        raise ValueError(f"its option `forms` is {forms!r}. Give one of {', '.join(_CHOICE_FORMS)}")
    offered = read_options((row or {}).get("options") if options is None else options)
    if not offered:
        raise ValueError("there are no options. Add an `options` column, or give the reward the option `options`")
    if not (wanted := right_picks(answer, offered)):
        raise ValueError(f"the answer {answer!r} is not one of the letters {', '.join(offered)}")
    reply = reply_of(response)
    if forms == "box":
        reply = f"\\boxed{{{last_box(reply) or ''}}}"
    statement = stated_answer(reply)
    picked = picked_by_reply(reply, offered, is_lenient=forms == "any")
    if statement and statement.form == "sentence" and forms != "any":  # alone it is no answer, as in NeMo RL
        marked = picked_by_reply(without_sentences(reply), offered, is_lenient=False)
        if not marked:
            return Verdict(False)
        picked = marked if picked in (None, marked) else frozenset()
    unread = statement.text if statement else ""
    return Verdict(picked in wanted, ", ".join(sorted(picked)) if picked else unread)


def bbox_giou(
    response: str, answer: str, answer_tag: str = "answer", giou_penalty_thres: float = 10, malformed_score: float = 0
) -> dict[str, Any]:
    """The IoU of two boxes; below `giou_penalty_thres`, their generalised IoU. Correct from an IoU of 0.5."""
    expected = reference_rectangle(final_part(_untagged(answer, answer_tag)))
    if expected is None:
        raise ValueError(f"the answer {answer!r} is not a box [x1, y1, x2, y2] with x1 < x2 and y1 < y2")
    block = tagged_answer(reply_of(response), answer_tag)
    given = read_rectangle(block)
    if given is None:
        return {"reward": malformed_score, "correct": False, "extracted": ""}
    lefts, tops, rights, bottoms = zip(given, expected, strict=True)
    overlap = area((max(lefts), max(tops), min(rights), min(bottoms)))
    hull = area((min(lefts), min(tops), max(rights), max(bottoms)))
    union = area(given) + area(expected) - overlap
    iou = overlap / union
    reward = iou - (1 - union / hull) * (iou < giou_penalty_thres)
    return {"reward": reward, "correct": iou >= 0.5, "extracted": block}


def code_jaccard(response: str, answer: str) -> dict[str, Any]:
    """Shared words times the ratio of lengths. It ignores their order, so it does not judge correctness."""
    shorter, longer = sorted((split_reasoning(text)[1].strip().lower() for text in (response, answer)), key=len)
    if shorter == longer:
        return {"reward": float(bool(longer) or response.strip() == answer.strip())}
    left = set(shorter.split())
    right = set(longer.split())
    return {"reward": len(left & right) / len(left | right) * len(shorter) / len(longer)}


def _verdict(given: str, answer: str, is_same: Callable[[str, str], bool]) -> Verdict:
    return Verdict(bool(given) and any(is_same(given, right) for right in right_answers(answer)), given)


def _untagged(answer: str, tag: str) -> str:
    """A reference may be written in the recipe's own tags."""
    return last_block(reply_of(answer), tag) or answer
