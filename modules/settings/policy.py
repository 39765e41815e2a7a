"""The model and its input."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from omni.modules.settings.bounds import at_least
from omni.modules.settings.chat_template import template_text


@dataclass(frozen=True, kw_only=True)
class PolicySettings:
    """How the model is loaded and run."""

    family: str | None = None
    """A `Family` class of your own, as `package.module.Class` or `file.py:Class`. By default the config decides."""
    context_length: int = 4096
    """Limit on prompt plus response, in tokens. Rows that leave no room are dropped and counted."""
    train_vision: bool = False
    """Train the vision tower and its projector. This turns the feature cache off."""
    train_audio: bool = False
    """Train the audio tower and its projector. This turns the feature cache off."""
    freeze_router: bool = False
    """Leave the weights that choose each token's experts as they are."""
    activation_checkpointing: bool = False
    """Recompute each block in the backward pass, to save memory."""
    share_prompts: Literal["auto", "always", "never"] = "auto"
    """Run a prompt once for all its responses. `auto` does so where it saves time. `never` also packs no samples."""
    fused_attention: bool = True
    """Use torch's fused attention kernels, in the language model and the towers."""
    grouped_experts: bool = True
    """Compute all experts of a layer in one grouped product."""
    compile: bool = False
    """Fuse the norms, activations and feed-forward layers with `torch.compile`. The first step takes longer."""
    micro_batch_tokens: int = 4096
    """Token budget of one forward pass. It changes memory and speed, never the gradient. Context parallelism may give
    a rank less."""
    head_chunk_tokens: int = 1024
    """How many positions the output head sees at a time."""
    feature_cache_mib: int = 2048
    """Host memory, per rank, for the frozen towers' features of media that may come again."""
    video_frames: int = 32
    """The most frames to take from a video, spread evenly from its first to its last."""
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    """Overrides for the image and video processors, such as `do_image_splitting: false`."""
    chat_template: str | None = None
    """For a base model, or in place of the model's own: a Jinja text, a file, or a model to take it from. A run keeps
    the text."""
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    """Arguments for the chat template, such as `enable_thinking: false`."""
    tool_format: Literal["auto", "json", "xml", "short"] = "auto"
    """How the model writes a call of a tool. `auto` takes the chat template's own way, and `json` if it has none.
    `short` is `name(value)`, for small models."""
    trust_remote_code: bool = False
    """Run Python code from the model's repository. Models that transformers knows do not need it."""

    def __post_init__(self) -> None:
        at_least(1, "policy", micro_batch_tokens=self.micro_batch_tokens, head_chunk_tokens=self.head_chunk_tokens)
        at_least(1, "policy", video_frames=self.video_frames)
        at_least(2, "policy", context_length=self.context_length)
        at_least(0, "policy", feature_cache_mib=self.feature_cache_mib)
        if self.chat_template is not None:  # as text, so that whatever stores these settings needs no other file
            object.__setattr__(self, "chat_template", template_text(str(self.chat_template)))

    def longest_pass(self, context_parallel_size: int = 1) -> int:
        """The most tokens that one rank runs in a pass."""
        return math.ceil(max(self.micro_batch_tokens, self.context_length) / context_parallel_size)

    def pass_budget(self, context_parallel_size: int = 1) -> int:
        """The tokens with which one rank's pass is filled. Under context parallelism, a longer sample is split."""
        return min(self.micro_batch_tokens, self.longest_pass(context_parallel_size))

    def micro_batch_tokens_for(self, pass_budget: int, context_parallel_size: int = 1) -> int:
        """The value of `micro_batch_tokens` that would give this `pass_budget`."""
        is_within_context = pass_budget * context_parallel_size <= self.context_length
        return pass_budget if is_within_context else pass_budget * context_parallel_size
