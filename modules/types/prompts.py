"""Prompts and their grades. Grading workers import this file, so it loads no library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol

if TYPE_CHECKING:
    import numpy
    import PIL.Image

MediaKind = Literal["image", "video", "audio"]


class _MediaPart(ABC):
    """A data set makes it without reading it, and the encoder decodes it on demand."""

    kind: ClassVar[MediaKind]
    name: str
    sketch: Callable[[], bytes] | None = None  # hashes a little of the content. Whoever has found the file sets it.

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content: the key of the feature cache."""

    def fingerprint(self) -> bytes:
        """Equal for equal content, and cheap enough to take of a whole data set."""
        return self.digest().encode() if self.sketch is None else self.sketch()


class Image(_MediaPart):
    """A picture."""

    kind = "image"

    @abstractmethod
    def size(self) -> tuple[int, int]:
        """Width and height, upright."""

    @abstractmethod
    def load(self) -> PIL.Image.Image:
        """The upright RGB pixels."""

    def is_intact(self) -> bool:
        """Whether checksums vouch for the pixels, so that `omni check` need not decode them."""
        return False


class Audio(_MediaPart):
    """A sound."""

    kind = "audio"

    @abstractmethod
    def samples(self, rate: int) -> numpy.ndarray:
        """One channel of float32, at `rate` samples a second."""


class Video(_MediaPart):
    """A clip, decoded only as far as the chosen frames need."""

    kind = "video"
    sound: Audio | None = None  # its sound track, if the model is to hear it

    @abstractmethod
    def timing(self) -> tuple[int, float]:
        """How many frames it has, and how many of them pass in a second."""

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        """Upright RGB frames, one at a time. The indices ascend, and may repeat."""


MediaPart = Image | Video | Audio


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. Texts and media stand in the order in which the model reads them."""

    role: str
    parts: tuple[str | MediaPart, ...]


def media_parts(messages: Sequence[Message]) -> Iterator[MediaPart]:
    """A conversation's media in order, with a video's sound after the video."""
    for part in (part for message in messages for part in message.parts if not isinstance(part, str)):
        yield part
        if isinstance(part, Video) and part.sound is not None:
            yield part.sound


@dataclass(frozen=True)
class Score:
    """The grade of one response. An environment makes it; shaping, metrics and the rollout log read it.

    With an `error`, the other fields mean nothing: the rollout is left out of training and of the mean reward.
    """

    reward: float
    correct: bool | None = None  # None: the reward says nothing about correctness, as with format credit
    parts: Mapping[str, float] = field(default_factory=dict)  # each reward's own value, by name
    error: str | None = None  # why the grader failed
    # The answer that was read from the response. Empty: there is none. None: nobody looked.
    extracted: str | None = field(default=None, compare=False)

    @property
    def has_no_answer(self) -> bool:
        """Whether a reward looked for an answer and found none, which is not the same as finding a wrong one."""
        return self.extracted == ""


class Environment(Protocol):
    """Grades responses. It sees texts, never tokens, and each prompt brings its own. For example:

    class Brevity:
        def score(self, prompt, responses):
            return [Score(reward=1 / (1 + len(response))) for response in responses]
    """

    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]:
        """One score for each response, in order. A grader's failure is a `Score.error`, not an exception."""


@dataclass(frozen=True)
class Prompt:
    """One row of a data set, ready to be asked. A source makes it; the encoder and its environment read it.

    Its media have not been decoded yet. The same row has the same `id` in every run.
    """

    id: str
    source: str  # the data set's name
    messages: tuple[Message, ...]
    answer: str
    environment: Environment
    row: Mapping[str, Any] = field(default_factory=dict)  # the row's columns, for graders
    response: str | None = None  # what supervised training teaches, where that is not the bare answer
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own, for the chat template
    fault: str | None = None  # why the row could not be read. It then has no messages, and is skipped.

    @property
    def images(self) -> list[Image]:
        return [part for message in self.messages for part in message.parts if isinstance(part, Image)]


class PromptSource(Protocol):
    """Hands out prompts in a fixed order. The data module makes it, and every rank takes the same prompts from it."""

    position: int  # how many it has handed out. Setting it goes back to that place.

    def __len__(self) -> int:
        """The number of rows in one pass."""

    def take(self, count: int) -> list[Prompt]:
        """The next prompts. Only a finite source returns fewer than `count`."""

    def skip(self, prompt: Prompt, cause: str) -> None:
        """Note that one of them cannot be used. Raises an `OmniError` if that makes too many."""
