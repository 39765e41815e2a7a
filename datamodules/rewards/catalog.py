"""What the rest of Omni needs to know about each built-in reward. A new one gets a row here."""

from collections.abc import Callable, Iterable, Sequence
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
    # What a prompt that asks for this form holds, as a pattern. Empty: a model may well use the form unasked.
    request: str = ""
    compares_whole: bool = True  # a response gets nothing unless it gives the very answer


_TAGGED = "<{tag}>{answer}</{tag}>"
_ASKS_FOR_TAGS = r"<{tag}>|\b{tag}\W{{1,2}}tags?\b"

BUILT_IN = {
    "bbox_giou": BuiltIn(
        builtin.bbox_giou,
        ("<{tag}>{unquoted}</{tag}>",),
        reads="[x1, y1, x2, y2] in <answer></answer> tags",
        request=_ASKS_FOR_TAGS,
    ),
    "code_jaccard": BuiltIn(
        builtin.code_jaccard, ("{answer}",), reads="all the words of the reply", compares_whole=False
    ),
    "exact_alnum": BuiltIn(
        builtin.exact_alnum, (_TAGGED,), reads="the answer in <answer></answer> tags", request=_ASKS_FOR_TAGS
    ),
    "final_answer": BuiltIn(
        builtin.final_answer,
        (_TAGGED, "{answer}"),
        reads='<answer> tags, \\boxed{}, "#### X", "Answer: X" or a short reply',
    ),
    "first_match": BuiltIn(builtin.first_match, ("{answer}",), reads="the first match of its pattern, or first number"),
    "format": BuiltIn(
        builtin.format,
        (),
        reads="<think></think> and <answer></answer> tags",
        request=_ASKS_FOR_TAGS,
        compares_whole=False,
    ),
    "geo3k": BuiltIn(
        builtin.geo3k,
        ("</think>{boxed}",),
        is_maths=True,
        reads="the answer in \\boxed{}",
        request=r"boxed|\bin a box\b",
    ),
    "math_expr": BuiltIn(
        builtin.math_expr,
        (_TAGGED,),
        is_maths=True,
        reads="the answer in <answer></answer> tags",
        request=_ASKS_FOR_TAGS,
    ),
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
        request=r"letter|boxed|<answer>|answer:|字母",
    ),
}
MATHS = tuple(name for name, reward in BUILT_IN.items() if reward.is_maths)

_LENIENT = "final_answer"


def advice_on_form(rewards: Iterable[str], responses: Sequence[str], answers: Sequence[str]) -> str:
    """Say which form the rewards of these names read, and whether the default reward would find right answers.

    `answers` has the reference of each response. The result is empty if there is nothing to say.
    """
    names = list(rewards)
    readers = [name for name in names if name in BUILT_IN and BUILT_IN[name].right_responses]
    sentences = [f"The reward `{name}` reads {BUILT_IN[name].reads}." for name in readers]
    if _LENIENT not in names:
        pairs = [(response, answer) for response, answer in zip(responses, answers, strict=True) if answer]
        if right := sum(builtin.final_answer(response, answer) >= 1 for response, answer in pairs):
            sentences.append(
                f"`{_LENIENT}` reads more forms, and finds the right answer in {right} of {len(responses)} such "
                f"responses. Choose it with --data.rewards {_LENIENT}, or in the data set's own `rewards`."
            )
    return " ".join(sentences)
