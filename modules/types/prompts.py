"""Prompts and their grades. Grading workers import this file, so it loads no library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, runtime_checkable

if TYPE_CHECKING:
    import numpy
    import PIL.Image

    from omni.modules.types.episodes import Episode, Session, Toolbox

MediaKind = Literal["image", "video", "audio"]

# The `error` of a response for which every reward returned None. It has no score, though no grader is at fault.
NO_REWARD_APPLIES = "no reward applies, since each one that has a weight returned None"


class _MediaPart(ABC):
    """A data set makes it without reading it, and the encoder decodes it on demand."""

    kind: ClassVar[MediaKind]
    name: str
    sketch: Callable[[], bytes] | None = None  # hashes a little of the content. Whoever has found the file sets it.
    written: Sequence[str] | None = None  # how its row names it, if not by its `name`: in base64, or frame by frame
    is_download = False  # whether each process that reads it fetches it from a URL

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content: the key of the feature cache."""

    def fingerprint(self) -> bytes:
        """Equal for equal content, and cheap enough to take of a whole data set."""
        return self.digest().encode() if self.sketch is None else self.sketch()

    def __getstate__(self) -> dict[str, Any]:
        """`sketch` and `written` serve the process that reads the data set, so they do not travel to others."""
        return {name: value for name, value in vars(self).items() if name not in ("sketch", "written")}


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
    whole: Video | None = None  # the video of which it is a stretch. The model is then told its frames' `times`.

    @abstractmethod
    def timing(self) -> tuple[int, float]:
        """How many frames it has, and how many of them pass in a second."""

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        """Upright RGB frames, one at a time. The indices ascend, and may repeat."""

    def times(self) -> Sequence[float]:
        """When each frame appears, in seconds from the beginning of the whole video."""
        count, fps = self.timing()
        return [index / fps for index in range(count)]

    def seconds(self) -> float:
        """When its last frame ends, on the same clock."""
        return self.times()[-1] + 1 / self.timing()[1]

    def track(self) -> Audio | None:
        """Its sound track, whether or not the model is to hear it with the frames."""
        return self.sound


MediaPart = Image | Video | Audio


@dataclass(frozen=True)
class ToolCall:
    """A model's request to run a tool, as it was parsed from a turn or read from a row."""

    name: str
    arguments: Mapping[str, Any] = field(default_factory=dict, hash=False)
    fault: str | None = None  # why it cannot be run as it was written, in words for the model


@dataclass(frozen=True)
class Message:
    """One turn of a conversation. Texts and media stand in the order in which the model reads them."""

    role: str
    parts: tuple[str | MediaPart, ...]
    calls: tuple[ToolCall, ...] = ()  # that end an assistant's turn. A `tool` message follows for each, in order.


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
    Nor do they mean anything unless it `is_graded`, but such a rollout is trained on: a teacher scores it.
    """

    reward: float
    correct: bool | None = None  # None: the reward says nothing about correctness, as with format credit
    parts: Mapping[str, float] = field(default_factory=dict)  # each reward's own value, by name
    error: str | None = None  # why the grader failed
    # The answer that was read from the response. Empty: there is none. None: nobody looked.
    extracted: str | None = field(default=None, compare=False)
    # Whether it counts as wrong only because a bare number, such as 0.5, fell short of full marks.
    is_partial: bool = field(default=False, compare=False)
    notes: Mapping[str, Any] = field(default_factory=dict, compare=False)  # for people; JSON can hold them
    is_graded: bool = True  # False: its row has no answer, and needs none

    @property
    def has_reward(self) -> bool:
        """Whether `reward` is a measurement, which may be reported."""
        return self.is_graded and self.error is None

    @property
    def has_no_answer(self) -> bool:
        """Whether a reward looked for an answer and found none, which is not the same as finding a wrong one."""
        return self.extracted == ""


UNGRADED = Score(0.0, is_graded=False)


@dataclass(frozen=True)
class TrainerState:
    """How far training has come, for a reward that changes over a run. The names are those that TRL's rewards read."""

    global_step: int = 0  # steps finished
    max_steps: int = 1
    epoch: float = 0.0  # passes over the training rows
    is_world_process_zero: bool = True


class SampledTexts(list[str]):
    """The responses to one prompt. To an environment it is a list of texts, which also knows how they came about."""

    def __init__(
        self,
        texts: Iterable[str],
        token_ids: Sequence[Sequence[int]] | None,
        trainer_state: TrainerState | None = None,
        episodes: Sequence[Episode] | None = None,
        sessions: Sequence[Session] | None = None,
    ) -> None:
        super().__init__(texts)
        self.token_ids = token_ids  # of each response, with its stop token
        self.trainer_state = trainer_state or TrainerState()
        self.episodes = episodes  # of each response, which is then the model's last turn. None without a toolbox.
        self.sessions = sessions  # in which those were played. They stay open until grading ends.


class Environment(Protocol):
    """Grades responses. It sees texts, and each prompt brings its own. For example:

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
    # The data set's columns that `row` does not hold under that very name: renamed ones, and None for absent ones.
    other_columns: Mapping[str, Any] = field(default_factory=dict)
    toolbox: Toolbox | None = None  # what answers the model's turns. None: its first reply is its last.
    response_calls: tuple[ToolCall, ...] = ()  # with which the turn that supervised training teaches ends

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


@dataclass(frozen=True)
class StepOutcomes:
    """How the groups of a training step came out. The rollout callback makes it, alike on every rank."""

    # For each group with two graded rollouts or more: the share that has its commonest reward, and at least a half.
    agreements: Sequence[tuple[Prompt, float]]
    group_size: int
    steps_in_flight: int  # how many later steps may still grade a prompt that has been drawn by now


@runtime_checkable
class AdaptingSource(Protocol):
    """A `PromptSource` that may choose its later prompts by the outcomes of earlier ones."""

    def end_step(self, outcomes: StepOutcomes) -> dict[str, float]:
        """Take in a step that has all its groups. Returns metrics for it."""
