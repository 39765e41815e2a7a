"""What the policy is trained on."""

from dataclasses import dataclass

from torch import Tensor

from omni.modules.types.rollouts import Encoded, Media, Routes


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
