"""What every part of a reward provides, and what it gets to see."""

import inspect
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, Protocol

from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import OmniError
from omni.modules.types.prompts import Message, Prompt, SampledTexts, Score, TrainerState

SLOW_SECONDS = 60.0  # the default limit for graders that may run programs or ask a judge

PendingScores = Callable[[], list[Score]]  # waits for the scores, or computes them in the calling thread
PendingPart = Callable[[], Sequence[Score | None]]  # the same for one part, with None where that does not apply

_PROMPT_COLUMNS = ("prompt", "messages", "conversations", "conversation", "question")


@dataclass(frozen=True)
class Task:
    """A prompt in plain values, which can go to another process."""

    answer: str
    row: dict[str, Any] = field(default_factory=dict)
    messages: list[dict[str, str]] = field(default_factory=list)
    source: str = ""  # the data set's name
    other_columns: dict[str, Any] = field(default_factory=dict)  # as in `Prompt`
    token_ids: Sequence[Sequence[int]] | None = None  # of the group's responses, where they are known
    trainer_state: TrainerState = field(default_factory=TrainerState)

    @classmethod
    def of(cls, prompt: Prompt, responses: Sequence[str] = ()) -> "Task":
        sampled = responses if isinstance(responses, SampledTexts) else SampledTexts(responses, token_ids=None)
        messages = [{"role": turn.role, "content": _as_text(turn)} for turn in prompt.messages]
        others = dict(prompt.other_columns)
        row = dict(prompt.row)
        return cls(prompt.answer, row, messages, prompt.source, others, sampled.token_ids, sampled.trainer_state)

    @property
    def columns(self) -> dict[str, Any]:
        """The row under the data set's names and under Omni's. `answer` is there whatever the data set calls it."""
        return ({"answer": self.answer} if self.answer else {}) | self.other_columns | self.row

    @property
    def question(self) -> str:
        return next((turn["content"] for turn in reversed(self.messages) if turn["role"] == "user"), "")

    @property
    def is_conversation(self) -> bool:
        """Whether the row writes its prompt as a list of messages."""
        cells = [cell for name in _PROMPT_COLUMNS if (cell := self.row.get(name))]
        return any(re.match(r"\s*\[\s*\{", str(cell[:1] if isinstance(cell, list) else cell)) for cell in cells)


class Grader(Protocol):
    """One part of a reward. `WeightedRewards` makes it from a `RewardSettings`."""

    def start(self, task: Task, responses: Sequence[str], cleanup: ExitStack) -> PendingPart:
        """Begins whatever can run in the background, and leaves it to `cleanup` to cancel that."""


def check_options(part: RewardSettings, function: Callable[..., Any], *given: Any) -> None:
    """Refuse options that do not fit `function(*given, **options)`."""
    signature = inspect.signature(function)
    try:
        signature.bind(*given, **part.options)
    except TypeError as error:
        known = list(signature.parameters)[len(given) :]
        raise OmniError(
            f"data.rewards: the options do not fit `{part.name}`: {error}. "
            f"Its options are: {', '.join(known) or 'none'}."
        ) from error


def is_count(value: Any, minimum: int = 1) -> bool:
    return isinstance(value, int) and value >= minimum


def _as_text(message: Message) -> str:
    return "".join(part if isinstance(part, str) else f"<{part.kind}>" for part in message.parts)
