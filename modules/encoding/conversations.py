"""A conversation to samples whose loss covers the assistant's turns, as the model's own chat template writes them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch

from omni.modules.encoding.encoder import Encoder
from omni.modules.encoding.tools.bridges import without_media
from omni.modules.errors import require
from omni.modules.types.prompts import Message, Prompt
from omni.modules.types.rollouts import Encoded
from omni.modules.types.samples import Sample


@dataclass(frozen=True)
class _Turn:
    """One of the assistant's turns, with all that precedes it."""

    messages: Sequence[Message]  # up to and including this turn
    ids: list[int]  # theirs, media not expanded, up to the turn's stop token
    length: int  # how many of those the assistant wrote


def conversation_samples(encoder: Encoder, prompt: Prompt) -> list[Sample] | None:
    """The samples that teach a row's conversation and its response. None if they fill the context.

    Usually one sample holds all turns. A template that rewrites history, say by dropping earlier reasoning, gives
    several, so that each turn is learnt after the very tokens that would precede it in generation. A row with calls,
    results or a toolbox is one sample, put together as an episode is.
    """
    response = prompt.response
    if response is None:
        response = "" if prompt.response_calls else prompt.answer
    require(response.strip() or prompt.response_calls, "it has nothing to teach. Fill in `response` or remove the row.")
    messages = (*prompt.messages, Message("assistant", (response,), prompt.response_calls))
    ends = [end for end in range(2, len(messages) + 1) if messages[end - 1].role == "assistant"]
    require(
        all(_has_content(messages[end - 1]) for end in ends),
        "an earlier assistant turn is empty, which would teach the model to say nothing. Fill it in or remove the row.",
    )
    if encoder.is_far_too_long(encoder.text.render(messages, prompt.template_kwargs)):
        return None
    if prompt.toolbox is not None or any(message.calls or message.role == "tool" for message in messages):
        sample = _episode_sample(encoder, _joined(messages), prompt.template_kwargs)
        return None if sample is None else [sample]
    chains: list[list[_Turn]] = []
    stripped: list[_Turn] = []  # the template drops their reasoning even where they are the last turn
    for turn in (_turn(encoder, prompt, messages[:end]) for end in ends):
        if encoder.replies.lacks_reasoning(turn.ids[-turn.length :], turn.messages[-1]):
            stripped.append(turn)
        elif chains and turn.ids[: len(chains[-1][-1].ids)] == chains[-1][-1].ids:
            chains[-1].append(turn)
        else:
            chains.append([turn])
    samples = [_chain_sample(encoder, chain, prompt.template_kwargs) for chain in chains]
    samples += [_reply_sample(encoder, turn.messages, prompt.template_kwargs) for turn in stripped]
    fitting = [sample for sample in samples if sample is not None]
    return fitting if len(fitting) == len(samples) else None


def _chain_sample(encoder: Encoder, chain: Sequence[_Turn], options: Mapping[str, Any]) -> Sample | None:
    """The last turn's conversation, in which all turns of the chain are taught."""
    encoded = encoder.encode(chain[-1].messages, options)
    return None if encoded is None else _sample(encoded, chain, encoder.policy.stop_ids)


def _reply_sample(encoder: Encoder, messages: Sequence[Message], options: Mapping[str, Any]) -> Sample | None:
    """The last turn as it would be sampled, after the prompt that the template makes of the others."""
    *earlier, reply = messages
    ids = encoder.replies.write(earlier, reply, options)
    asked = encoder.encode(earlier, options, encoder.context_length - len(ids))
    if asked is None:
        return None
    encoded = asked.followed_by(Encoded.of_tokens(torch.tensor(ids), encoder.family.tokenizer.decode(ids)))
    return _with_targets(encoded, torch.arange(len(asked), len(encoded)))


def _has_content(message: Message) -> bool:
    return bool(message.calls) or any(not isinstance(part, str) or part.strip() for part in message.parts)


def _joined(messages: Sequence[Message]) -> list[Message]:
    """Some rows give what the assistant says and the calls that follow it as two turns. A model writes them as one."""
    joined: list[Message] = []
    for message in messages:
        if joined and message.role == joined[-1].role == "assistant" and not joined[-1].calls:
            gap = ("\n",) if any(message.parts) else ()
            message = replace(message, parts=(*joined.pop().parts, *gap, *message.parts))
        joined.append(message)
    return joined


def _episode_sample(encoder: Encoder, messages: Sequence[Message], options: Mapping[str, Any]) -> Sample | None:
    """The prompt, and then each of the assistant's turns as it would be sampled, with the bridges between them."""
    places = [index for index, message in enumerate(messages) if message.role == "assistant"]
    opening = messages[: places[0]]
    require(opening, "it begins with the assistant's turn. Put a user's turn before that.")
    exchanges = [(messages[start], messages[start + 1 : end]) for start, end in pairwise(places)]
    turns = [encoder.replies.write(opening, reply, options, results) for reply, results in exchanges]
    turns.append(encoder.replies.write(opening, messages[-1], options))
    for reply, results in exchanges:
        count = sum(result.role == "tool" for result in results)
        require(
            not reply.calls or count == len(reply.calls),
            f"a turn with {len(reply.calls)} calls has {count} results. Give one `tool` turn for each call.",
        )
    # Images shrink to leave room for the texts that are still to come.
    texts = [encoder.bridges.between(reply, list(map(without_media, results)), options) for reply, results in exchanges]
    gaps = [len(encoder.text.tokenize(bridge.text)) - 1 for bridge in texts]
    room = encoder.context_length - sum(map(len, turns)) - sum(gaps)
    encoded = encoder.encode(opening, options, room)
    if encoded is None:
        return None
    room -= len(encoded)
    targets: list[int] = []
    for index, turn in enumerate(turns):
        if index:
            room += gaps[index - 1]
            bridge = encoder.bridge(*exchanges[index - 1], turns[index - 1][-1], options, room, opening)
            if bridge is None:
                return None
            room -= len(bridge)
            encoded = encoded.followed_by(bridge)
        targets += range(len(encoded), len(encoded) + len(turn))
        encoded = encoded.followed_by(Encoded.of_tokens(torch.tensor(turn), encoder.family.tokenizer.decode(turn)))
    return _with_targets(encoded, torch.tensor(targets))


def _turn(encoder: Encoder, prompt: Prompt, messages: Sequence[Message]) -> _Turn:
    family = encoder.family
    text = encoder.text
    asked = text.tokenize(text.render(messages[:-1], prompt.template_kwargs))
    ids = text.tokenize(text.render(messages, prompt.template_kwargs))
    start = text.reply_start(asked, ids)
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
    return _with_targets(encoded, torch.cat(spans))


def _with_targets(encoded: Encoded, places: torch.Tensor) -> Sample:
    is_target = torch.zeros(len(encoded), dtype=torch.bool).index_fill(0, places, True)
    return Sample(prefix=Encoded.of_tokens(encoded.ids[:0]), tail=encoded, is_target=is_target)
