"""What the encoder and the engines make of a prompt, up to the step that holds it all."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import PIL.Image
import torch
from torch import Tensor

from omni.modules.types.prompts import MediaKind, Prompt, PromptSource, Score

_UNGRADED = Score(0.0)


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or sound as the model sees it. Every rollout and every pass refers to the same object."""

    text: str  # what replaces the placeholder in the prompt
    inputs: Mapping[str, Tensor]  # the processor's output; pixels and spectra go once a frozen tower has seen them
    features: Tensor | None = None  # [media tokens, width], in host memory
    image: PIL.Image.Image | None = None  # only for engines that need raw media
    kind: MediaKind = "image"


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
    score: Score = _UNGRADED
    routes: Routes | None = None


@dataclass(frozen=True, eq=False)
class Group:
    """One draw of one prompt. Advantages compare rollouts within this object, whatever their tokens."""

    prompt: Prompt
    encoded: Encoded
    rollouts: tuple[Rollout, ...]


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
