"""What the rest of Omni needs to know about each built-in reward. A new one gets a row here."""

from collections.abc import Callable
from typing import Any, NamedTuple

from omni.datamodules.rewards import builtin


class BuiltIn(NamedTuple):
    """A reward that a recipe can name without a path."""

    function: Callable[..., Any]
    # Responses of which one must get full marks, as templates that `omni check` fills in with a row's answer.
    # A reward without any does not read the answer, so rows may lack one.
    right_responses: tuple[str, ...]
    is_maths: bool = False  # math-verify is slow to start and can run for ever, so it gets workers and a time limit
    reads: str = ""  # the form of response that it reads, in words that follow "it reads"


_TAGGED = "<{tag}>{answer}</{tag}>"

BUILT_IN = {
    "bbox_giou": BuiltIn(
        builtin.bbox_giou, ("<{tag}>{unquoted}</{tag}>",), reads="[x1, y1, x2, y2] in <answer></answer> tags"
    ),
    "code_jaccard": BuiltIn(builtin.code_jaccard, ("{answer}",), reads="all the words of the reply"),
    "exact_alnum": BuiltIn(builtin.exact_alnum, (_TAGGED,), reads="the answer in <answer></answer> tags"),
    "final_answer": BuiltIn(
        builtin.final_answer,
        (_TAGGED, "{answer}"),
        reads='<answer> tags, \\boxed{}, "#### X", "Answer: X" or a short reply',
    ),
    "first_match": BuiltIn(builtin.first_match, ("{answer}",), reads="the first match of its pattern, or first number"),
    "format": BuiltIn(builtin.format, (), reads="<think></think> and <answer></answer> tags"),
    "geo3k": BuiltIn(builtin.geo3k, ("</think>{boxed}",), is_maths=True, reads="the answer in \\boxed{}"),
    "math_expr": BuiltIn(builtin.math_expr, (_TAGGED,), is_maths=True, reads="the answer in <answer></answer> tags"),
    "math_verify": BuiltIn(
        builtin.math_verify,
        ("{boxed}",),
        is_maths=True,
        reads='<answer> tags, \\boxed{}, "#### X", "Answer: X" or the last expression',
    ),
    "multiple_choice": BuiltIn(
        builtin.multiple_choice,
        ("\\boxed{{{capitals}}}",),
        reads='a capital letter in \\boxed{}, in <answer> tags, after "Answer:" or alone',
    ),
}
MATHS = tuple(name for name, reward in BUILT_IN.items() if reward.is_maths)
