"""What every part of a reward provides, and what it gets to see."""

import inspect
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Message, Prompt, Score

CONTEXT = ("row", "messages")  # the parameters through which a function asks for more than the answer
SLOW_SECONDS = 60.0  # the default limit for graders that may run programs or ask a judge

PendingScores = Callable[[], list[Score]]  # waits for the scores, or computes them in the calling thread


@dataclass(frozen=True)
class Task:
    """A prompt in plain values, which can go to another process."""

    answer: str
    row: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)

    @classmethod
    def of(cls, prompt: Prompt) -> "Task":
        messages = [{"role": turn.role, "content": _as_text(turn)} for turn in prompt.messages]
        return cls(prompt.answer, dict(prompt.row), messages)


class Grader(Protocol):
    """One part of a reward. `WeightedRewards` makes it from a `RewardSettings`."""

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingScores:
        """Begins whatever can run in the background, and leaves it to `cleanup` to cancel that."""


def check_options(part: RewardSettings, function: Callable[..., Any], *given: Any, **named: Any) -> None:
    """Refuse options that do not fit `function(*given, **named, **options)`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*given, **named, **part.options)
    except TypeError as error:
        known = [name for name in list(signature.parameters)[len(given) :] if name not in CONTEXT]
        raise OmniError(
            f"data.rewards: the options do not fit `{part.name}`: {error}. "
            f"Its options are: {', '.join(known) or 'none'}."
        ) from error


def is_count(value: Any, minimum: int = 1) -> bool:
    return isinstance(value, int) and value >= minimum


def _as_text(message: Message) -> str:
    return "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in message.parts)
