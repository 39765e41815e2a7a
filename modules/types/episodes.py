"""Episodes: rollouts in which the model calls tools, or acts in an environment. This file loads no library.

The data's side deals in messages and never sees a token. The model's side deals in tokens and never runs a tool.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, Protocol, TypeVar, get_args

from omni.modules.types.prompts import MediaPart, Message, Prompt, Score

Value = TypeVar("Value")
Pending = Callable[[], Value]  # waits for work that has been started, and returns its result

Ending = Literal[
    "answer",  # the model wrote a turn to which there was nothing to reply
    "environment",  # the environment said that the episode is over
    "max_turns",  # the last allowed turn asked for another
    "max_tokens",  # `max_new_tokens` were sampled, over all turns
    "context",  # a turn or a result did not fit the context
    "timeout",  # a tool did not answer in time. The episode is masked.
    "fault",  # a tool crashed, a server was lost, or a result could not be encoded. The episode is masked.
]
ENDINGS: tuple[Ending, ...] = get_args(Ending)


@dataclass(frozen=True)
class Feedback:
    """A session's answer to a turn. Without `messages`, the episode ends."""

    messages: tuple[Message, ...] = ()  # a `tool` message for each call, in call order, or an environment's `user` turn
    is_done: bool = False  # the environment has ended the episode. The model is not shown `messages` then.
    reward: float | None = None  # for this turn, if the environment gave one
    calls: int = 0  # how many of the turn's calls were answered, with a result or an error. A game's move is one.
    mistakes: int = 0  # how many of those with an error of the model's making
    fault: str | None = None  # what went wrong on our side. It ends the episode, and masks it.
    timed_out: bool = False  # whether the `fault` is a time limit


@dataclass(frozen=True)
class Turn:
    """What the model wrote in one go, and what came back."""

    text: str  # as it was written, with thinking and calls
    reply: Message  # the same, taken apart: the calls, and the text around them
    tokens: int  # sampled ones
    results: tuple[Message, ...] = ()  # what the model read next. The last turn has none.
    reward: float | None = None
    calls: int = 0  # as in `Feedback`
    mistakes: int = 0


@dataclass(frozen=True)
class Episode:
    """The record of one rollout's turns. The collector makes it; rewards, metrics and the rollout log read it."""

    turns: tuple[Turn, ...]  # at least one
    ending: Ending
    opening: tuple[str | MediaPart, ...] = ()  # what the environment's `reset` added to the prompt's last turn
    verdict: Score | None = None  # the environment's own grade of the whole episode, if it gives one
    fault: str | None = None  # why it is masked

    @property
    def messages(self) -> tuple[Message, ...]:
        """The conversation after the prompt. It ends with the model's last turn."""
        return tuple(message for turn in self.turns for message in (turn.reply, *turn.results))

    @property
    def calls(self) -> int:
        return sum(turn.calls for turn in self.turns)

    @property
    def mistakes(self) -> int:
        return sum(turn.mistakes for turn in self.turns)

    def without_media(self) -> Episode:
        """With a marker such as `<image>` in the place of each image, video and sound."""
        turns = (replace(turn, results=tuple(map(_without_media, turn.results))) for turn in self.turns)
        return replace(self, turns=tuple(turns), opening=_texts(self.opening))

    def outline(self) -> Episode:
        """Its counts, without texts and media, for ranks other than its group's home."""
        empty = Message("assistant", ())
        turns = tuple(replace(turn, text="", reply=empty, results=()) for turn in self.turns)
        return replace(self, turns=turns, opening=())


class Session(Protocol):
    """One rollout's own tools and environment. It lives on one rank, from `reset` to `close`.

    Each method starts its work and returns at once, so that all episodes of a step overlap. None raises for a failure:
    the model's mistakes are messages, and ours are a `fault`. Media in messages must survive pickling.
    """

    def reset(self) -> Pending[Feedback]:
        """Begin. The parts of the feedback's messages are appended to the prompt's last turn."""

    def step(self, text: str, reply: Message, is_last: bool) -> Pending[Feedback]:
        """Answer a whole turn, given as `Turn` holds it. One that was cut off never comes here.

        If it `is_last`, the model will read no result, so no call is run. A game still takes its move.
        """

    def finish(self, episode: Episode) -> Pending[Score | None]:
        """The environment's verdict on an episode without a fault. One with an `error` masks the episode."""

    def close(self) -> Pending[None]:
        """Release all that it holds. This comes once, after grading or after any error, perhaps during other work."""


class Toolbox(Protocol):
    """All that the model can act on in a prompt's episodes. The tools' schemas are in its `template_kwargs`."""

    def open(self, prompt: Prompt, seed: int) -> Session:
        """A new session, which does nothing until its `reset`. The rollouts of a group get the same `seed`."""


def _without_media(message: Message) -> Message:
    return replace(message, parts=_texts(message.parts))


def _texts(parts: tuple[str | MediaPart, ...]) -> tuple[str, ...]:
    return tuple(part if isinstance(part, str) else f"<{part.kind}>" for part in parts)
