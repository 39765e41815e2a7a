"""Draws a step's prompts, and replaces those that cannot be used. One rank, its home, encodes each."""

import logging
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from omni.modules.distributed.ranks import Ranks
from omni.modules.encoding.clips import Clips, Help, HelpWanted
from omni.modules.encoding.sharing import Waiting, encode_shared, shared_videos
from omni.modules.errors import OmniError, require
from omni.modules.types.prompts import Prompt
from omni.modules.types.rollouts import Encoded, Step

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


def encode_at_home(
    prompts: Sequence[Prompt],
    homes: Sequence[int],
    encode: Callable[[Prompt], Result | None],
    ranks: Ranks,
    clips: Clips | None = None,
) -> list[Result | Fault | None]:
    """What `encode` gives for each prompt. Its home gets that whole, and the other ranks its outline.

    With the encoder's `clips`, all ranks help with long videos. A prompt that has one stops short of the tower, says so
    in place of its outline, and is tried again once the runs have come. Other prompts cost no further collective.
    """
    if ranks.count == 1:
        return [attempt(encode, prompt) for prompt in prompts]
    held = Help()
    own: dict[int, Any] = {}
    found: dict[int, Any] = {}

    def outlines(indices: Sequence[int]) -> dict[int, Any]:
        at_home = [index for index in indices if homes[index] == ranks.index]
        for index in at_home:
            own[index] = _attempt_with_help(encode, prompts[index], ranks.index, clips, held)
        return {index: _outline(own[index]) for index in at_home}

    untried = list(range(len(prompts)))
    while untried:
        found |= {index: each for share in ranks.gather(partial(outlines, untried)) for index, each in share.items()}
        untried = [index for index in untried if isinstance(found[index], Waiting)]
        if untried and clips is not None:
            encode_shared([(prompts[index], found[index]) for index in untried], clips, held, ranks)
    return [own.get(index, found[index]) for index in range(len(prompts))]


def take_usable(
    step: Step,
    encode: Callable[[Prompt], Result | None],
    context_length: int,
    ranks: Ranks,
    homes: Sequence[int] | None = None,
    clips: Clips | None = None,
) -> list[tuple[Prompt, Result]]:
    """An encoded prompt for each of `homes`, fewer only if the source ends. `encode` gives None for one too long.

    By default there are `step.size`, dealt to the ranks in turn. `clips` are as in `encode_at_home`.
    """
    waiting = [index % ranks.count for index in range(step.size)] if homes is None else list(homes)
    drawn: list[tuple[Prompt, Result]] = []
    dropped: list[str] = []
    skipped: list[str] = []
    in_a_row = 0
    while waiting and (prompts := step.source.take(len(waiting))):
        step.taken += prompts
        tried = waiting[: len(prompts)]
        waiting = waiting[len(prompts) :]
        results = encode_at_home(prompts, tried, encode, ranks, clips)
        for prompt, home, result in zip(prompts, tried, results, strict=True):
            if isinstance(result, Fault):
                step.source.skip(prompt, result.cause)
                skipped.append(f"{prompt.id}: {result.cause}")
            elif result is None:
                dropped.append(prompt.id)
            else:
                drawn.append((prompt, result))
                in_a_row = 0
                continue
            waiting.append(home)
            in_a_row += 1
        # Twice its length spans a whole pass over a source, wherever it starts.
        if in_a_row >= min(2 * len(step.source), _MAX_DROPS_IN_A_ROW):
            require(dropped, f"None of the last {in_a_row} prompts can be used, such as {''.join(skipped[-1:])}")
            raise OmniError(too_long_message(dropped, context_length))
    note_unusable(step, skipped, dropped, ranks)
    return drawn


def note_unusable(step: Step, skipped: Sequence[str], dropped: Sequence[str], ranks: Ranks) -> None:
    """Count and log the prompts that were `skipped`, each with its cause, or `dropped` as too long."""
    if ranks.index == 0:
        _log(skipped, dropped)
    step.dropped += dropped
    step.metrics[SKIPPED] = step.metrics.get(SKIPPED, 0.0) + len(skipped)


def too_long_message(dropped: Sequence[str], context_length: int) -> str:
    """Explain why a source gave no prompt at all."""
    if not dropped:
        return "All its rows were skipped, for the reasons above. `omni check` lists them."
    return (
        f"All of the {len(set(dropped))} prompts tried, such as {dropped[0]}, fill the context of "
        f"{context_length} tokens. Raise model.policy.context_length, or use smaller images or prompts."
    )


def _attempt_with_help(
    encode: Callable[[Prompt], Any], prompt: Prompt, home: int, clips: Clips | None, held: Help
) -> Any:
    try:
        with nullcontext() if clips is None else clips.helped(held, shared_videos(prompt)):
            return _with_home(attempt(encode, prompt), home)
    except HelpWanted as wanted:
        return Waiting.of(prompt, home, wanted.clips)


def _with_home(result: Any, home: int) -> Any:
    """`result` is a prompt's tokens, a conversation's samples, or what stands for neither."""
    if isinstance(result, list):
        return [replace(sample, prefix=replace(sample.prefix, home=home)) for sample in result]
    return replace(result, home=home) if isinstance(result, Encoded) else result


def _outline(result: Any) -> Any:
    if isinstance(result, list):
        return [sample.outline() for sample in result]
    return result.outline() if isinstance(result, Encoded) else result


def _log(skipped: Sequence[str], dropped: Sequence[str]) -> None:
    for text in dict.fromkeys(skipped):
        log.warning("Skipped %s", text)
    if names := list(dict.fromkeys(dropped)):
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        log.warning("Dropped as too long for the context: %s%s.", ", ".join(names[:3]), more)
