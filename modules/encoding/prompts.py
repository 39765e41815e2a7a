"""Draws a step's prompts, and replaces those that cannot be used. Ranks share the encoding, and each gets all of it."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from omni.modules.distributed.ranks import Ranks
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Step

log = logging.getLogger(__name__)

Result = TypeVar("Result")

SKIPPED = "skipped_prompts"  # the key in `Step.metrics`

_MAX_DROPS_IN_A_ROW = 1000


@dataclass(frozen=True)
class Fault:
    """Why a row cannot be encoded. It travels between ranks as a result, so that none waits for another."""

    cause: str


def attempt(encode: Callable[[Prompt], Result], prompt: Prompt) -> Result | Fault:
    """Encode a prompt, or say what is wrong with its row. A fault of the code is not caught."""
    if prompt.fault is not None:
        return Fault(prompt.fault)
    try:
        return encode(prompt)
    except OmniError as error:
        return Fault(str(error))


def take_usable(
    step: Step, encode: Callable[[Prompt], Result | None], context_length: int, ranks: Ranks
) -> list[tuple[Prompt, Result]]:
    """`step.size` encoded prompts, fewer only if the source ends. `encode` gives None for one that is too long."""
    drawn: list[tuple[Prompt, Result]] = []
    dropped: list[str] = []
    skipped: list[str] = []
    in_a_row = 0
    while len(drawn) < step.size and (prompts := step.source.take(step.size - len(drawn))):
        step.taken += prompts
        results = ranks.map(lambda own: [attempt(encode, prompt) for prompt in own], prompts)
        for prompt, result in zip(prompts, results, strict=True):
            if isinstance(result, Fault):
                step.source.skip(prompt, result.cause)
                skipped.append(f"{prompt.id}: {result.cause}")
            elif result is None:
                dropped.append(prompt.id)
            else:
                drawn.append((prompt, result))
            in_a_row = in_a_row + 1 if result is None or isinstance(result, Fault) else 0
        # Twice its length spans a whole pass over a source, wherever it starts.
        if in_a_row >= min(2 * len(step.source), _MAX_DROPS_IN_A_ROW):
            require(dropped, f"None of the last {in_a_row} prompts can be used, such as {''.join(skipped[-1:])}")
            raise OmniError(too_long_message(dropped, context_length))
    if ranks.index == 0:
        _log(skipped, dropped)
    step.dropped += dropped
    step.metrics[SKIPPED] = step.metrics.get(SKIPPED, 0.0) + len(skipped)
    return drawn


def too_long_message(dropped: Sequence[str], context_length: int) -> str:
    """Explain why a source gave no prompt at all."""
    if not dropped:
        return "All its rows were skipped, for the reasons above. `omni check` lists them."
    return (
        f"All of the {len(set(dropped))} prompts tried, such as {dropped[0]}, fill the context of "
        f"{context_length} tokens. Raise model.policy.context_length, or use smaller images or prompts."
    )


def _log(skipped: Sequence[str], dropped: Sequence[str]) -> None:
    for text in dict.fromkeys(skipped):
        log.warning("Skipped %s", text)
    if names := list(dict.fromkeys(dropped)):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        log.warning("Dropped as too long for the context: %s%s.", ", ".join(names[:3]), more)
