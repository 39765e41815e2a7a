"""The built-in rewards: `function(response, answer, **options)`.

A reward returns a number, where 1 or more means correct, or a dict of `reward` and, if it judges that, `correct`.
"""

import re
from collections.abc import Mapping
from typing import Any

from omni.datamodules.rewards.answers import (
    Rectangle,
    chosen_letter,
    last_block,
    last_box,
    read_options,
    read_rectangle,
    same_operators,
    same_text,
    split_reasoning,
)
from omni.datamodules.rewards.maths import same_math, states_math


def format(response: str, answer: str, think_tag: str = "think", answer_tag: str = "answer") -> dict[str, Any]:
    """0.25 for a thinking block plus 0.75 for an answer block, whatever they hold."""
    thinks, answers = (last_block(response, tag) is not None for tag in (think_tag, answer_tag))
    return {"reward": 0.25 * thinks + 0.75 * answers}


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    """1 if the last answer block equals the answer, but for case, spacing and punctuation."""
    block = last_block(response, answer_tag)
    return float(block is not None and same_text(block, answer))


def geo3k(response: str, answer: str, format_score: float = 0.1) -> dict[str, Any]:
    """The last box must equal the answer as mathematics; `format_score` of the reward is for a box after thinking."""
    box = last_box(response)
    correct = box is not None and same_math(box, answer)
    after_box = response.partition("</think>")[2].partition("\\boxed{")[2]
    return {"reward": (1 - format_score) * correct + format_score * ("}" in after_box), "correct": correct}


def final_answer(response: str, answer: str) -> float:
    """Like `exact_alnum` but minding operators, on the last answer block, else the last box, else the whole reply."""
    reply = split_reasoning(response)[1]
    candidates = (last_block(reply, "answer"), last_box(reply), reply)
    given = next(text for text in candidates if text is not None)
    return float(same_text(given, answer) and same_operators(given, answer))


def first_match(response: str, answer: str, pattern: str = r"-?\d+(?:\.\d+)?") -> float:
    """1 if the first match of `pattern`, by default the first number, equals the answer."""
    match = re.search(pattern, response, re.IGNORECASE)
    return float(match is not None and same_text(match[0], answer))


def math_expr(response: str, answer: str, tag: str = "answer") -> float:
    """1 if the last answer block equals the answer as mathematics."""
    block = last_block(response, tag)
    return float(block is not None and same_math(block, answer))


def math_verify(response: str, answer: str) -> float:
    """1 if the result that math-verify finds anywhere in the response equals the answer as mathematics."""
    return float(states_math(response, answer))


def multiple_choice(response: str, answer: str, options: Any = None, *, row: Mapping[str, Any] | None = None) -> float:
    """1 if the last box after the thinking names the answer's letter, and no other option."""
    offered = read_options((row or {}).get("options") if options is None else options)
    if not offered:
        raise ValueError("there are no options. Add an `options` column, or give the reward the option `options`")
    if (letter := answer.strip().upper()) not in offered:
        raise ValueError(f"the answer {answer!r} is not one of the letters {', '.join(offered)}")
    box = last_box(split_reasoning(response)[1])
    return float(box is not None and chosen_letter(box, offered) == letter)


def bbox_giou(
    response: str, answer: str, answer_tag: str = "answer", giou_penalty_thres: float = 10, malformed_score: float = 0
) -> dict[str, Any]:
    """The IoU of two boxes; below `giou_penalty_thres`, their generalised IoU. Correct from an IoU of 0.5."""
    given = read_rectangle(last_block(response, answer_tag) or "")
    expected = read_rectangle(re.sub("['\"]", "", answer))  # a data file may quote each number
    if expected is None or not _area(expected):
        raise ValueError(f"the answer {answer!r} is not a box [x1, y1, x2, y2] with x1 < x2 and y1 < y2")
    if given is None:
        return {"reward": malformed_score, "correct": False}
    lefts, tops, rights, bottoms = zip(given, expected, strict=True)
    overlap = _area((max(lefts), max(tops), min(rights), min(bottoms)))
    hull = _area((min(lefts), min(tops), max(rights), max(bottoms)))
    union = _area(given) + _area(expected) - overlap
    iou = overlap / union
    return {"reward": iou - (1 - union / hull) * (iou < giou_penalty_thres), "correct": iou >= 0.5}


def code_jaccard(response: str, answer: str) -> dict[str, Any]:
    """Shared words times the ratio of lengths. It ignores their order, so it does not judge correctness."""
    shorter, longer = sorted((response.strip().lower(), answer.strip().lower()), key=len)
    if shorter == longer:
        return {"reward": 1.0}
    left = set(shorter.split())
    right = set(longer.split())
    return {"reward": len(left & right) / len(left | right) * len(shorter) / len(longer)}


def _area(box: Rectangle) -> float:
    left, top, right, bottom = box
    return max(right - left, 0) * max(bottom - top, 0)
