"""What the policy is trained on."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from omni.modules.types.rollouts import Encoded, Media, Rollout, Routes


@dataclass(frozen=True, eq=False)
class TeacherScores:
    """What a teacher makes of a sample's targets. The sample's home has one of the tensors, and other ranks none."""

    teacher: int  # the number of its model among those of the run
    source: str  # the data set's name
    logprobs: Tensor | None = None  # [R], for the sampled-token form
    states: Tensor | None = None  # [R, the teacher's width], from which its head gives the whole distributions


@dataclass(frozen=True, eq=False)
class Sample:
    """A rollout or a conversation as the loss sees it: a prefix, a tail, and which of the tail's tokens are targets.

    GRPO makes one of each rollout and SFT of each conversation; batching and the objective read them. Samples with the
    same `prefix` object can share its computation. Every per-token tensor has one entry for each target. A sample
    never changes: each stage of a step returns copies with more fields filled in.

        one reply       prefix: the prompt    tail: the reply                targets: all
        several turns   prefix: the prompt    tail: replies, observations    targets: the replies
        supervised      prefix: empty         tail: the conversation         targets: the assistant's turns
    """

    prefix: Encoded
    tail: Encoded
    is_target: Tensor  # [T], bool; never a media token, nor a token with nothing before it
    generation_logprobs: Tensor | None = None  # [R], from the engine; None if no engine wrote the targets
    advantage: float = 0.0
    masked: bool = False  # left out of the loss and its denominators
    old_logprobs: Tensor | None = None  # [R], from the trainer before the step's first update; None if not needed
    reference_logprobs: Tensor | None = None  # [R]; None without a KL penalty
    token_advantages: Tensor | None = None  # [R], in place of `advantage` where a rollout's tokens differ
    routes: Routes | None = None  # None: the routers choose freely
    policy_version: int = 0  # steps finished when its first target was sampled
    teacher_scores: TeacherScores | None = None  # None without a teacher

    @classmethod
    def of_response(cls, prefix: Encoded, ids: Tensor) -> Sample:
        """Tokens that continue `prefix`, all of them targets."""
        return cls(prefix, Encoded.of_tokens(ids), torch.ones(len(ids), dtype=torch.bool))

    @classmethod
    def of_rollout(cls, prefix: Encoded, rollout: Rollout) -> Sample:
        """The sampled tokens are the targets, and observations only context."""
        if rollout.ids.is_meta:  # every rank makes every outline, and joining empty tensors is slow
            tail = Encoded.of_tokens(
                torch.empty(len(rollout.ids) + rollout.observed_count, dtype=torch.long, device="meta")
            )
        else:
            tail = reduce(Encoded.followed_by, (segment.encoded for segment in rollout.segments))
        is_target = _sampled_places(rollout)
        return cls(
            prefix, tail, is_target, rollout.logprobs, routes=rollout.routes, policy_version=rollout.policy_version
        )

    @property
    def home(self) -> int | None:
        """The rank that holds its tokens and log-probs. None if all ranks do."""
        return self.prefix.home

    def outline(self) -> Sample:
        """Of a sample without log-probs: what other ranks than its home know of it."""
        return replace(self, prefix=self.prefix.outline(), tail=self.tail.outline())

    @property
    def targets(self) -> Tensor:
        """[R]: the ids whose log-probs a pass returns."""
        return self.tail.ids[self.is_target]

    @cached_property
    def target_count(self) -> int:
        return int(self.is_target.sum())

    @cached_property
    def input_count(self) -> int:
        """How many of the tail's tokens the decoder reads. A last target predicts nothing, so it is left out."""
        return len(self.tail) - int(self.is_target[-1])


LogProbs = Mapping[Sample, Tensor]  # [R] for each sample


class Credit(NamedTuple):
    """What a rollout was trained with. `GRPO.training_step` returns one for each, for callbacks to read."""

    reward: float | None  # after shaping; None if the grader failed
    sample: Sample


@dataclass(frozen=True)
class Branches:
    """The lengths of a prefix and of the tails that each continue it, as they lie in one packed row.

    With a `prompt` of 0 the tails are whole samples, which have nothing in common. Those come first in a row.
    """

    prompt: int
    responses: tuple[int, ...]  # input tokens of each tail; never 0


@dataclass(frozen=True, eq=False)
class Tokens:
    """The decoder's input."""

    ids: Tensor  # [B, L]
    positions: Tensor  # [A, B, L]
    is_media: Tensor  # [B, L]
    media: tuple[Media, ...]  # in the order of their positions
    routes: Tensor | None = None  # [B, L, layers, experts per token], to be replayed


class Offsets(NamedTuple):
    """Where a sample's two parts begin among the B * L tokens of a micro-batch."""

    prefix: int
    tail: int


@dataclass(frozen=True, eq=False)
class MicroBatch:
    """The input of one forward pass. Batching makes it, and the policy returns a log-prob for each of its targets."""

    samples: tuple[Sample, ...]
    tokens: Tokens
    offsets: tuple[Offsets, ...]  # of each sample
    branches: tuple[Branches, ...] | None  # None: the plain path, one padded row per sample
    is_split: bool = False  # whether each rank of the policy's team runs a part of every row

    @property
    def shares_prefixes(self) -> bool:
        return any(group.prompt for group in self.branches or ())

    @property
    def targets(self) -> Tensor:
        """[sum of R], one sample after another."""
        return torch.cat([sample.targets for sample in self.samples])

    @property
    def predictors(self) -> Tensor:
        """[sum of R]: for each target, the place of the token before it, whose output predicts it."""
        places = []
        for sample, start in zip(self.samples, self.offsets, strict=True):
            in_tail = sample.is_target.nonzero()[:, 0]
            prefix_end = start.prefix + len(sample.prefix)
            places.append(torch.where(in_tail == 0, prefix_end, start.tail + in_tail) - 1)
        return torch.cat(places)


def _sampled_places(rollout: Rollout) -> Tensor:
    """[T]: which of all the tokens that follow the prompt were sampled."""
    if not rollout.observations:  # repeated without a copy, since every rank holds it, also for an outline
        return torch.tensor(True).expand(len(rollout.ids))
    is_sampled = torch.ones(len(rollout.ids) + rollout.observed_count, dtype=torch.bool)
    observed = 0
    for after, encoded in rollout.observations:
        is_sampled[after + observed : after + observed + len(encoded)] = False
        observed += len(encoded)
    return is_sampled
