"""What travels from a data row to a gradient: Prompt, Encoded, Rollout, Group, Step, Sample, MicroBatch.

Shapes: P prompt tokens, R response tokens, A position axes (1, or 3 for Qwen-VL), B rows, L row length.
"""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy
import PIL.Image
import torch
from torch import Tensor


class Image(Protocol):
    """A picture that is decoded only on demand."""

    name: str

    def digest(self) -> str:
        """A hash of the content: the key of the feature cache."""

    def size(self) -> tuple[int, int]:
        """Width and height, upright."""

    def load(self) -> PIL.Image.Image:
        """The upright RGB pixels."""


class Audio(ABC):
    """A sound that is decoded only on demand."""

    name: str

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content."""

    @abstractmethod
    def samples(self, rate: int) -> numpy.ndarray:
        """One channel of float32, at `rate` samples a second."""


class Video(ABC):
    """A clip that is decoded only on demand, and only as far as the chosen frames need."""

    name: str
    sound: Audio | None = None  # its sound track, if the model is to hear it

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content."""

    @abstractmethod
    def timing(self) -> tuple[int, float]:
        """How many frames it has, and how many of them pass in a second."""

    @abstractmethod
    def frames(self, indices: Sequence[int]) -> Iterator[PIL.Image.Image]:
        """Upright RGB frames, one at a time. The indices ascend, and may repeat."""


MediaPart = Image | Video | Audio


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | MediaPart, ...]


@dataclass(frozen=True)
class Score:
    """The grade of one response."""

    reward: float
    correct: bool | None = None  # None: the reward says nothing about correctness, as with format credit
    parts: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None  # why the grader failed


class Environment(Protocol):
    def score(self, prompt: Prompt, responses: Sequence[str]) -> list[Score]: ...


@dataclass(frozen=True)
class Prompt:
    id: str
    source: str  # the data set's name
    messages: tuple[Message, ...]
    answer: str
    environment: Environment
    row: Mapping[str, Any] = field(default_factory=dict)  # the row's columns, for graders
    response: str | None = None  # what supervised training teaches, where that is not the bare answer
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)  # the row's own, for the chat template

    @property
    def images(self) -> list[Image]:
        parts = (part for message in self.messages for part in message.parts)
        return [part for part in parts if not isinstance(part, str | Video | Audio)]


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or sound as the model sees it. Every rollout and every pass refers to the same object."""

    text: str  # what replaces the placeholder in the prompt
    inputs: Mapping[str, Tensor]  # the processor's output; pixels and spectra go once a frozen tower has seen them
    features: Tensor | None = None  # [media tokens, width], in host memory
    image: PIL.Image.Image | None = None  # only for engines that need raw media


@dataclass(frozen=True, eq=False)
class Encoded:
    """A prompt, tokenised once."""

    ids: Tensor  # [P], placeholders expanded
    positions: Tensor  # [A, P]
    is_media: Tensor  # [P], where features replace token embeddings
    media: tuple[Media, ...] = ()
    text: str = ""  # the rendered prompt, placeholders not expanded

    def __len__(self) -> int:
        return len(self.ids)

    def response_positions(self, length: int) -> Tensor:
        """[A, length]: text after the prompt advances all axes together."""
        start = int(self.positions.max()) + 1
        return torch.arange(start, start + length).expand(len(self.positions), -1)


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that each input token was sent to, in each MoE layer."""

    prompt: Tensor  # [P, layers, experts per token]; one object for a whole group
    response: Tensor  # [R - 1, layers, experts per token]


@dataclass(frozen=True, eq=False)
class Rollout:
    ids: Tensor  # [R], exactly as sampled, the stop token included
    logprobs: Tensor  # [R], float32, after the ban and the temperature
    truncated: bool  # ran out of room before a stop token
    policy_version: int = 0  # steps finished when it was sampled
    text: str = ""
    score: Score = Score(0.0)
    routes: Routes | None = None


@dataclass(frozen=True, eq=False)
class Group:
    """One draw of one prompt. Advantages compare rollouts within this object, whatever their tokens."""

    prompt: Prompt
    encoded: Encoded
    rollouts: tuple[Rollout, ...]


class PromptSource(Protocol):
    def __len__(self) -> int: ...

    def take(self, count: int) -> list[Prompt]:
        """The next prompts. Only a finite source returns fewer than `count`."""


class Step:
    """Lightning's batch: it arrives empty and the rollout callback fills it.

    Not a dataclass, which Lightning would copy and cast on its way to `training_step`.
    """

    def __init__(self, source: PromptSource, size: int, has_several_sources: bool = False) -> None:
        self.source = source
        self.size = size
        self.has_several_sources = has_several_sources
        self.groups: list[Group] = []
        self.dropped: list[str] = []  # ids of prompts too long for the context
        self.seconds: dict[str, float] = {}
        self.metrics: dict[str, float] = {}  # what filling it has to report
        self.start_clock()

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start


@dataclass(eq=False)
class Sample:
    """One rollout as the loss sees it."""

    prompt: Encoded
    ids: Tensor  # [R]
    generation_logprobs: Tensor  # [R], from the engine
    advantage: float = 0.0
    masked: bool = False  # left out of the loss and its denominators
    old_logprobs: Tensor | None = None  # [R], from the trainer before the step's first update
    reference_logprobs: Tensor | None = None  # [R]
    token_advantages: Tensor | None = None  # [R], in place of `advantage` where a rollout's tokens differ
    routes: Routes | None = None
    within: Tensor | None = None  # [R], for a whole conversation as `prompt`: where `ids` stand in it


@dataclass(frozen=True)
class Branches:
    """A prompt followed, in one packed row, by the responses that each continue it."""

    prompt: int
    responses: tuple[int, ...]  # input tokens of each response; never 0


@dataclass(frozen=True, eq=False)
class Tokens:
    """The decoder's input."""

    ids: Tensor  # [B, L]
    positions: Tensor  # [A, B, L]
    is_media: Tensor  # [B, L]
    media: tuple[Media, ...]  # in the order of their positions
    routes: Tensor | None = None  # [B, L, layers, experts per token], to be replayed


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """One forward pass."""

    samples: tuple[Sample, ...]
    tokens: Tokens
    predictors: Tensor  # [sum of R]: for each response token, the flat position whose output predicts it
    branches: tuple[Branches, ...] | None  # None: the plain path, one padded row per sample


Metrics = dict[str, float]
Options = dict[str, Any]
