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


BUILT_IN = {
    "bbox_giou": BuiltIn(builtin.bbox_giou, ("<{tag}>{unquoted}</{tag}>",)),
    "code_jaccard": BuiltIn(builtin.code_jaccard, ("{answer}",)),
    "exact_alnum": BuiltIn(builtin.exact_alnum, ("<{tag}>{answer}</{tag}>",)),
    "final_answer": BuiltIn(builtin.final_answer, ("<{tag}>{answer}</{tag}>", "{answer}")),
    "first_match": BuiltIn(builtin.first_match, ("{answer}",)),
    "format": BuiltIn(builtin.format, ()),
    "geo3k": BuiltIn(builtin.geo3k, ("</think>{boxed}",), is_maths=True),
    "math_expr": BuiltIn(builtin.math_expr, ("<{tag}>{answer}</{tag}>",), is_maths=True),
    "math_verify": BuiltIn(builtin.math_verify, ("{boxed}",), is_maths=True),
    "multiple_choice": BuiltIn(builtin.multiple_choice, ("\\boxed{{{capitals}}}",)),
}
MATHS = tuple(name for name, reward in BUILT_IN.items() if reward.is_maths)
