"""What the encoder and the engines make of a prompt, up to the step that holds it all."""

from __future__ import annotations

import hashlib
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import PIL.Image
import torch
from torch import Tensor

from omni.modules.types.episodes import Episode
from omni.modules.types.prompts import MediaKind, Prompt, PromptSource, Score

_UNGRADED = Score(0.0)


@dataclass(frozen=True, eq=False)
class Media:
    """One image, video or sound as the model sees it.

    A family's processor makes it, and the encoder adds the features. All rollouts and passes refer to the same object.
    If towers are trained, a long video is one of these for each run of its frames, and the first has the whole text.
    """

    text: str  # what replaces the placeholder in the prompt
    inputs: Mapping[str, Tensor]  # the processor's output; pixels and spectra go once a frozen tower has seen them
    features: Tensor | None = None  # [media tokens, width], in host memory; None until a tower has run
    image: PIL.Image.Image | None = None  # only for engines that need raw media
    kind: MediaKind = "image"

    @cached_property
    def features_digest(self) -> str:
        """The same for equal features, on every rank. An engine keys its caches by it."""
        assert self.features is not None
        return hashlib.sha256(self.features.contiguous().view(torch.uint8).numpy().data).hexdigest()


@dataclass(frozen=True, eq=False)
class Encoded:
    """A stretch of tokens with its media, such as a prompt. The encoder makes it; engines and the policy read it.

    It is never tokenised again, only appended to. Positions start at 0, and `media` fill the marked places in order.
    """

    ids: Tensor  # [P], placeholders expanded
    positions: Tensor  # [A, P]
    is_media: Tensor  # [P], where features replace token embeddings
    media: tuple[Media, ...] = ()
    text: str = ""  # as rendered, placeholders not expanded
    home: int | None = None  # the rank that holds it, while the others have its outline; None if all ranks hold it

    @classmethod
    def of_tokens(cls, ids: Tensor, text: str = "") -> Encoded:
        """Tokens without media. Their one position axis stands for all that the model has."""
        positions = torch.arange(len(ids), device=ids.device)[None]
        return cls(ids, positions, torch.zeros_like(ids, dtype=torch.bool), text=text)

    def outline(self) -> Encoded:
        """Its length and its home, for the other ranks. The tensors are empty, so reading them raises an error."""
        return Encoded(self.ids.to("meta"), self.positions.to("meta"), self.is_media.to("meta"), home=self.home)

    @property
    def is_outline(self) -> bool:
        return self.ids.is_meta

    def __len__(self) -> int:
        return self.ids.numel()  # packing asks this very often, and `len` of a tensor is several times as slow

    @property
    def next_position(self) -> int:
        """Where the tokens that follow begin, on every axis. A video's time may have run further than its last one."""
        return int(self.positions[:, -1].max()) + 1 if len(self) and not self.is_outline else len(self)

    def followed_by(self, other: Encoded) -> Encoded:
        """Both as one stretch, in which the other's positions go on from these."""
        axes = max(len(self.positions), len(other.positions))
        later = other.positions + self.next_position
        return Encoded(
            ids=torch.cat([self.ids, other.ids]),
            positions=torch.cat([self.positions.expand(axes, -1), later.expand(axes, -1)], dim=1),
            is_media=torch.cat([self.is_media, other.is_media]),
            media=self.media + other.media,
            text=self.text + other.text,
        )


@dataclass(frozen=True, eq=False)
class Routes:
    """The experts that each input token was sent to, in each MoE layer. An engine or a pass records them for replay."""

    prompt: Tensor  # [P, layers, experts per token]; one object for a whole group
    response: Tensor  # [input tokens of the tail, layers, experts per token]


class Observation(NamedTuple):
    """Tokens that the policy read in the middle of a rollout, but did not write."""

    after: int  # how many sampled tokens precede it
    encoded: Encoded


class Resumption(NamedTuple):
    """The place at which newer weights went on with a rollout: one that was carried over, or begun ahead."""

    after: int  # how many sampled tokens precede it
    policy_version: int  # of the tokens from here on


class Segment(NamedTuple):
    """One part of a rollout: sampled tokens, or an observation."""

    encoded: Encoded
    is_sampled: bool


@dataclass(frozen=True, eq=False)
class Rollout:
    """One attempt at a prompt. An engine makes it, the collector adds text and score, and GRPO trains on it.

    `ids` and `logprobs` hold the sampled tokens alone, and at least one. `segments` has all that follows the prompt.
    """

    ids: Tensor  # [R], exactly as sampled, the stop token included
    logprobs: Tensor  # [R], float32, after the ban and the temperature
    truncated: bool  # ran out of room before a stop token or a stop string
    policy_version: int = 0  # steps finished when its first token was sampled
    text: str = ""  # what is graded: of an episode, the model's last turn without its calls
    score: Score = _UNGRADED
    routes: Routes | None = None  # None unless the request asked for them
    observations: tuple[Observation, ...] = ()  # in order; a single reply has none
    resumptions: tuple[Resumption, ...] = ()  # in order; one that was sampled within one step has none
    episode: Episode | None = None  # None if its prompt has no toolbox

    def outline(self) -> Rollout:
        """Its lengths and its score, for ranks other than its group's home. It has no text, and empty tensors."""
        observations = tuple(Observation(after, encoded.outline()) for after, encoded in self.observations)
        return replace(
            self,
            ids=self.ids.to("meta"),
            logprobs=self.logprobs.to("meta"),
            text="",
            routes=None,
            observations=observations,
            episode=self.episode and self.episode.outline(),
        )

    def without_features(self) -> Rollout:
        """For people to read: without the features and routes that only training needs."""
        observations = (Observation(after, replace(encoded, media=())) for after, encoded in self.observations)
        return replace(self, routes=None, observations=tuple(observations))

    @property
    def observed_count(self) -> int:
        """How many tokens its observations take of the context."""
        return sum(len(observation.encoded) for observation in self.observations)

    @property
    def policy_versions(self) -> Tensor:
        """[R]: for each token, how many steps were finished when it was sampled."""
        versions = torch.full((len(self.ids),), self.policy_version)
        for after, version in self.resumptions:
            versions[after:] = version
        return versions

    @property
    def segments(self) -> list[Segment]:
        """Sampled and observed stretches, in the order in which the policy met them."""
        first, *later = self.ids.tensor_split([observation.after for observation in self.observations])
        segments = [Segment(Encoded.of_tokens(first), is_sampled=True)]
        for observation, ids in zip(self.observations, later, strict=True):
            segments.append(Segment(observation.encoded, is_sampled=False))
            segments.append(Segment(Encoded.of_tokens(ids), is_sampled=True))
        return segments


@dataclass(frozen=True, eq=False)
class Group:
    """One prompt with its graded rollouts. The collector makes it, and GRPO compares the rollouts within it.

    A prompt that is drawn twice gives two groups, and so do two rows with the same tokens.
    """

    prompt: Prompt
    encoded: Encoded
    rollouts: tuple[Rollout, ...]


class Step:
    """Lightning's batch. The data module makes it empty, the rollout callback fills it, and the module trains on it.

    Once filled, every rank has all its groups: some whole, and the others as outlines. It is no dataclass, because
    Lightning would copy and cast one.
    """

    def __init__(self, source: PromptSource, size: int, has_several_sources: bool = False) -> None:
        self.source = source
        self.size = size  # how many usable prompts it asks for
        self.has_several_sources = has_several_sources
        self.taken: list[Prompt] = []  # all that it took from the source, usable or not
        self.dropped: list[str] = []  # ids of those that were too long for the context
        self.groups: list[Group] = []
        self.seconds: dict[str, float] = {}  # by phase
        self.metrics: dict[str, float] = {}  # what filling it has to report
        self.phase: str | None = None  # the latest that has begun
        self.answered = 0  # prompts whose rollouts this rank's engine has finished so far
        self.asked = 0  # how many of those it waits for
        self._started = time.perf_counter()

    def empty(self) -> None:
        """Forget all that it was filled with. The time that this took still counts."""
        self.taken = []
        self.dropped = []
        self.groups = []
        self.metrics = {}

    def start_clock(self) -> None:
        self._started = time.perf_counter()

    def elapsed(self) -> float:
        return time.perf_counter() - self._started

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        self.phase = phase
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self.seconds[phase] = self.seconds.get(phase, 0.0) + time.perf_counter() - start
