"""What the conformance test must know of a tiny model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch

CHECKS = ("forward", "shared prompt", "two ranks", "split", "vLLM", "export")
MEDIA = ("text", "image", "video", "sound", "video with sound")


@dataclass(frozen=True)
class Tiny:
    """A tiny random checkpoint of a real class. It is one row of the manual's table of families."""

    title: str  # of the models that it stands for
    family: str  # the class that Omni must choose for it
    build: Callable  # writes it into a folder, and returns that
    media: tuple[str, ...] = ("text",)  # those of `MEDIA` that it takes
    # (folder, messages, settings) to the arguments of the model's own forward pass, made by transformers' processor
    # alone. None: the chat template and the processor as the Auto classes call them, for texts and images.
    own_inputs: Callable | None = None
    # A folder to the model that has `logits`, loaded in float32 by transformers alone. None: an Auto class.
    own_model: Callable | None = None
    settings: Mapping = field(default_factory=dict)  # of `PolicySettings`
    engine_dtype: torch.dtype = torch.float32  # bf16, where vLLM's CPU kernels take nothing else
    gaps: Mapping[str, str] = field(default_factory=dict)  # why a check, or "check: medium", cannot be run
