"""Draws a step's prompts, and replaces those that do not fit. Ranks share the encoding, and each gets all of it."""

import logging
from collections.abc import Callable, Sequence
from typing import TypeVar

from omni.modules.errors import OmniError
from omni.modules.ranks import Ranks
from omni.modules.types import Prompt, Step

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MAX_DROPS_IN_A_ROW = 1000


def draw(
    step: Step, count: int, encode: Callable[[Prompt], Result | None], context_length: int, ranks: Ranks
) -> list[tuple[Prompt, Result]]:
    """`count` prompts of the step's source, fewer only if that ends. `encode` gives None for one that is too long."""

    def encode_named(prompt: Prompt) -> Result | None:
        try:
            return encode(prompt)
        except OmniError as error:
            raise OmniError(f"{prompt.id}: {error}") from error

    drawn: list[tuple[Prompt, Result]] = []
    dropped: list[str] = []
    in_a_row = 0
    while len(drawn) < count and (prompts := step.source.take(count - len(drawn))):
        results = ranks.map(lambda own: [encode_named(prompt) for prompt in own], prompts)
        for prompt, result in zip(prompts, results, strict=True):
            if result is None:
                dropped.append(prompt.id)
            else:
                drawn.append((prompt, result))
            in_a_row = in_a_row + 1 if result is None else 0
        # Twice its length spans a whole pass over a source, wherever it starts.
        if in_a_row >= min(2 * len(step.source), _MAX_DROPS_IN_A_ROW):
            raise OmniError(too_long_message(dropped, context_length))
    if dropped and ranks.index == 0:
        names = list(dict.fromkeys(dropped))
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        log.warning("Dropped as too long for the context: %s%s.", ", ".join(names[:3]), more)
    step.dropped += dropped
    return drawn


def too_long_message(dropped: Sequence[str], context_length: int) -> str:
    return (
        f"All of the {len(set(dropped))} prompts tried, such as {dropped[0]}, fill the context of "
        f"{context_length} tokens. Raise model.policy.context_length, or use smaller images or prompts."
    )
