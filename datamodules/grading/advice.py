"""What the built-in rewards can say about responses that earn nothing."""

from collections.abc import Iterable, Sequence

from omni.datamodules.rewards import final_answer
from omni.datamodules.rewards.catalog import BUILT_IN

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
        if right := sum(final_answer(response, answer) >= 1 for response, answer in pairs):
            sentences.append(
                f"`{_LENIENT}` reads more forms, and finds the right answer in {right} of {len(responses)} such "
                f"responses. Choose it with --data.rewards {_LENIENT}, or in the data set's own `rewards`."
            )
    return " ".join(sentences)
