"""Llama-Nemotron. Its own code (DeciLM) offers only flash-attn or the plain product, so it gets fused attention here.

At 8,192 tokens the plain product needs 52 GB for one layer of the 49B model.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from omni.modules.distributed.context import Split
from omni.modules.families.family import Family
from omni.modules.families.layers import Layers, layers_of
from omni.modules.types import Arguments

_WINDOW_FIELDS = ("window_length", "prefill_sliding_window")


class DeciLMLayers(Layers):
    """The classes come from the model's repository, so they are known by name alone."""

    def patch(self, decoder: nn.Module) -> None:
        layers = [module for module in decoder.modules() if type(module).__name__ == "DeciLMAttention"]
        if not any(map(_has_window, layers)):
            for layer in layers:
                layer.__class__ = type("FusedDeciLMAttention", (_FusedAttention, type(layer)), {})
            decoder.register_forward_pre_hook(_hand_over_split, with_kwargs=True)

    def splitting_obstacle(self, decoder: nn.Module, sharing_obstacle: str | None) -> str | None:
        return None if layers_of(decoder, _FusedAttention) else "its own code computes attention with a window"

    def can_fuse_attention(self, decoder: Any) -> bool:
        return bool(layers_of(decoder, _FusedAttention)) or super().can_fuse_attention(decoder)


class LlamaNemotron(Family):
    """A text-only model that needs `model.policy.trust_remote_code`."""

    layers_class = DeciLMLayers

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return any("DeciLM" in str(target) for target in (fields.get("auto_map") or {}).values())


class _FusedAttention(nn.Module):
    """Serves whole rows that are padded on the right, as training's are, so it needs no mask but the causal one.

    With `fused_attention` off the repository's own code runs, which is what a run compares this with at its start.
    Only a split row never goes there.
    """

    split: Split | None = None  # of the pass that is running

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rotation = kwargs.get("position_embeddings")
        is_decoding = kwargs.get("past_key_value") is not None
        is_wanted = self.split is not None or torch.backends.cuda.flash_sdp_enabled()
        if is_decoding or not isinstance(rotation, tuple) or not is_wanted:
            return super().forward(hidden_states, *args, **kwargs)
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        if self.split is None:
            return self.o_proj(_attend(query, key, value).flatten(2)), None, None
        heads = self.split.heads(query.shape[1], key.shape[1])
        output = heads.attend(_attend, query.to(value.dtype), key.to(value.dtype), value)
        return self.o_proj(output.flatten(2)), None, None


def _attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """[B, heads, L, width] in, [B, L, heads, width] out."""
    # Repeated by hand, because the only fused kernel for float32 cannot share keys between heads.
    key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
    return scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2)


def _hand_over_split(decoder: Any, args: Any, kwargs: Arguments) -> tuple[Any, Arguments]:
    """The repository's code passes no further argument on, so the layers are told of `split` beforehand.

    They are told again before a block is recomputed, since another pass may have come in between.
    """
    layers = layers_of(decoder, _FusedAttention)
    split = kwargs.get("split")
    _tell(layers, split)
    if getattr(decoder, "gradient_checkpointing", False):
        contexts = partial(_checkpoint_contexts, layers, split)
        decoder._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False, context_fn=contexts)
    return args, {name: value for name, value in kwargs.items() if name != "split"}


def _tell(layers: Sequence[_FusedAttention], split: Split | None) -> None:
    for layer in layers:
        layer.split = split


def _checkpoint_contexts(layers: Sequence[_FusedAttention], split: Split | None) -> tuple[Any, Any]:
    """Those of a block's forward pass and of its recompute."""

    @contextmanager
    def recomputing() -> Iterator[None]:
        _tell(layers, split)
        yield

    return nullcontext(), recomputing()


def _has_window(layer: nn.Module) -> bool:
    settings = getattr(layer, "attention_config", None)
    return any(getattr(settings, name, None) for name in _WINDOW_FIELDS)
