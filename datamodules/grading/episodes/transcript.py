"""Episodes and conversations without their media, as rewards see them. They can go to another process."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from omni.modules.types.episodes import Episode, Turn
from omni.modules.types.prompts import MediaPart, Message


def as_text(parts: Iterable[str | MediaPart]) -> str:
    """The texts, with a marker such as `<image>` in the place of each piece of media."""
    return "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in parts)


def without_media(episode: Episode) -> Episode:
    """The same episode, in which each message has one text as its only part."""
    turns = tuple(
        replace(turn, reply=_flat(turn.reply), results=tuple(map(_flat, turn.results))) for turn in episode.turns
    )
    return replace(episode, turns=turns, opening=(as_text(episode.opening),) if episode.opening else ())


def single_turn(response: str, tokens: int = 0) -> Episode:
    """A response that called nothing, as the episode that ends at once."""
    return Episode((Turn(response, Message("assistant", (response,)), tokens),), "answer")


def is_move(turn: Turn) -> bool:
    """Whether a turn was not one for tools. In a game that has none, even a call is a move, and a user answers it."""
    return not turn.reply.calls or any(message.role == "user" for message in turn.results)


def as_chat(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as chat templates and TRL hold them. A `tool` message has the `name` of the call that it answers."""
    chat = []
    unanswered: list[str] = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": as_text(message.parts)}
        if message.role != "tool":
            unanswered = [call.name for call in message.calls]
        elif unanswered:
            entry["name"] = unanswered.pop(0)
        if calls := [call for call in message.calls if call.fault is None]:
            functions = [{"name": call.name, "arguments": dict(call.arguments)} for call in calls]
            entry["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        chat.append(entry)
    return chat


def as_completion(episode: Episode) -> list[dict[str, Any]]:
    """What TRL gives a reward for one rollout. As there, a turn without a well-formed call is all content."""
    messages: list[Message] = []
    for turn in episode.turns:
        has_calls = any(call.fault is None for call in turn.reply.calls)
        messages += [turn.reply if has_calls else replace(turn.reply, parts=(turn.text,)), *turn.results]
    return as_chat(messages)


def as_extra_info(episode: Episode) -> dict[str, Any]:
    """What verl adds to `extra_info`. It counts the prompt, each turn of the model's and each round of results."""
    rewarded = [turn for turn in episode.turns if turn.reward is not None]
    return {
        "num_turns": 2 * len(episode.turns),
        "tool_rewards": [turn.reward for turn in rewarded if not is_move(turn)],
        "turn_scores": [turn.reward for turn in rewarded if is_move(turn)],
    }


def _flat(message: Message) -> Message:
    return replace(message, parts=(as_text(message.parts),))
