"""The built-in rewards: `function(response, answer, **options)`.

A reward returns a number, where 1 or more means correct, or a `Score` that states correctness apart from the reward.
"""

import re

from omni.datamodules.grading.answers import last_block, last_box, same_math, same_operators, same_text
from omni.modules.types import Score

__all__ = ["exact_alnum", "final_answer", "first_match", "format", "geo3k"]


def format(response: str, answer: str, think_tag: str = "think", answer_tag: str = "answer") -> Score:
    """0.25 for a thinking block plus 0.75 for an answer block, whatever they hold."""
    thinks, answers = (last_block(response, tag) is not None for tag in (think_tag, answer_tag))
    return Score(0.25 * thinks + 0.75 * answers)


def exact_alnum(response: str, answer: str, answer_tag: str = "answer") -> float:
    """1 if the last answer block equals the answer, but for case, spacing and punctuation."""
    block = last_block(response, answer_tag)
    return float(block is not None and same_text(block, answer))


def geo3k(response: str, answer: str, format_score: float = 0.1) -> Score:
    """The last box must equal the answer as mathematics; `format_score` of the reward is for a box after thinking."""
    box = last_box(response)
    correct = box is not None and same_math(box, answer)
    after_box = response.partition("</think>")[2].partition("\\boxed{")[2]
    return Score((1 - format_score) * correct + format_score * ("}" in after_box), correct)


def final_answer(response: str, answer: str) -> float:
    """Like `exact_alnum` but minding operators, on the last answer block, else the last box, else the whole reply."""
    reply = response.rpartition("</think>")[2]
    candidates = (last_block(reply, "answer"), last_box(reply), reply)
    given = next(text for text in candidates if text is not None)
    return float(same_text(given, answer) and same_operators(given, answer))


def first_match(response: str, answer: str, pattern: str = r"-?\d+(?:\.\d+)?") -> float:
    """1 if the first match of `pattern`, by default the first number, equals the answer."""
    match = re.search(pattern, response, re.IGNORECASE)
    return float(match is not None and same_text(match[0], answer))
