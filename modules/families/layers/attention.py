"""Which kinds of attention can take packed samples and a shared prompt, and what a family tells them of images."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

_PACKABLE = {"full_attention", "sliding_attention"}


@dataclass(frozen=True, eq=False)
class Spans:
    """Runs of tokens that all see each other, as those of an image do. A decoder takes them as `spans`.

    A sliding window still hides the tokens that lie too far back.
    """

    ahead: Tensor  # [B, L]: how many of the tokens after it each token sees
    longest: int
    in_full_attention: bool  # False: only in the layers with a sliding window

    @classmethod
    def of_runs(cls, is_inside: Tensor, in_full_attention: bool, device: torch.device) -> Self:
        """A span for each unbroken run of the tokens that `is_inside` [B, L] marks."""
        length = is_inside.shape[1]
        places = torch.arange(length, device=is_inside.device)
        next_outside = torch.where(is_inside, length, places).flip(1).cummin(1).values.flip(1)
        ahead = (next_outside - places - 1).clamp(min=0)
        return cls(ahead.to(device), int(ahead.max()) + 1, in_full_attention)


def attention_obstacle(config: Any) -> str | None:
    """Why the layers of a language model with this `config` cannot take packed samples, or None."""
    others = sorted(set(getattr(config, "layer_types", None) or ()) - _PACKABLE)
    return f"its layers of type {' and '.join(others)} cannot take packed samples" if others else None
