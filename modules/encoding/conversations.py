"""A conversation to samples whose loss covers the assistant's turns, as the model's own chat template writes them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from omni.modules.encoding.encoder import Encoder
from omni.modules.errors import require
from omni.modules.types.prompts import Message, Prompt
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Sample

# A generation prompt may end differently from the start of a finished turn, as with an opened <think>.
_MAX_OPENING_TOKENS = 16


@dataclass(frozen=True)
class _Turn:
    """One of the assistant's turns, with all that precedes it."""

    messages: Sequence[Message]  # up to and including this turn
    ids: list[int]  # theirs, media not expanded, up to the turn's stop token
    length: int  # how many of those the assistant wrote


def conversation_samples(encoder: Encoder, prompt: Prompt) -> list[Sample] | None:
    """The samples that teach a row's conversation and its response. None if they fill the context.

    Usually one sample holds all turns. A template that rewrites history, say by dropping earlier reasoning, gives
    several, so that each turn is learnt after the very tokens that would precede it in generation.
    """
    response = prompt.answer if prompt.response is None else prompt.response
    require(response.strip(), "it has nothing to teach. Fill in `response` or remove the row.")
    messages = (*prompt.messages, Message("assistant", (response,)))
    ends = [end for end in range(2, len(messages) + 1) if messages[end - 1].role == "assistant"]
    require(
        all(_has_content(messages[end - 1]) for end in ends),
        "an earlier assistant turn is empty, which would teach the model to say nothing. Fill it in or remove the row.",
    )
    if encoder.is_far_too_long(encoder.text.render(messages, prompt.template_kwargs)):
        return None
    chains: list[list[_Turn]] = []
    for turn in (_turn(encoder, prompt, messages[:end]) for end in ends):
        if chains and turn.ids[: len(chains[-1][-1].ids)] == chains[-1][-1].ids:
            chains[-1].append(turn)
        else:
            chains.append([turn])
    samples = []
    for chain in chains:
        encoded = encoder.encode(chain[-1].messages, prompt.template_kwargs)
        if encoded is None:
            return None
        samples.append(_sample(encoded, chain, encoder.policy.stop_ids))
    return samples


def _has_content(message: Message) -> bool:
    return any(not isinstance(part, str) or part.strip() for part in message.parts)


def _turn(encoder: Encoder, prompt: Prompt, messages: Sequence[Message]) -> _Turn:
    family = encoder.family
    text = encoder.text
    asked = text.tokenize(text.render(messages[:-1], prompt.template_kwargs))
    ids = text.tokenize(text.render(messages, prompt.template_kwargs))
    differences = (index for index, (before, after) in enumerate(zip(asked, ids, strict=False)) if before != after)
    start = next(differences, len(asked))
    require(
        len(asked) - start <= _MAX_OPENING_TOKENS,
        f"{family.template_name} rewrites the prompt once it is answered, so the assistant's tokens "
        f"cannot be told apart. Change {family.template_place}, or model.policy.chat_template_kwargs.",
    )
    stops = [index for index in range(start, len(ids)) if ids[index] in encoder.policy.stop_ids]
    require(
        stops,
        f"{family.template_name} ends the assistant's turn without a stop token, so the model would "
        f"never learn to stop. In {family.template_place}, end that turn with {{{{ eos_token }}}}.",
    )
    return _Turn(messages, ids[: stops[-1] + 1], stops[-1] + 1 - start)


def _sample(encoded: Encoded, turns: Sequence[_Turn], stop_ids: Sequence[int]) -> Sample:
    """Mark the turns in the encoded conversation. Media move every position, so they are found by their stop tokens."""
    stops = torch.isin(encoded.ids, torch.tensor(stop_ids)).nonzero()[:, 0]
    spans = []
    for turn in turns:
        end = int(stops[sum(token in stop_ids for token in turn.ids) - 1]) + 1
        spans.append(torch.arange(end - turn.length, end))
        require(
            encoded.ids[spans[-1]].tolist() == turn.ids[-turn.length :],
            "an assistant turn holds media. Put media in user turns only.",
        )
    is_target = torch.zeros(len(encoded), dtype=torch.bool).index_fill(0, torch.cat(spans), True)
    return Sample(prefix=Encoded.of_tokens(encoded.ids[:0]), tail=encoded, is_target=is_target)
