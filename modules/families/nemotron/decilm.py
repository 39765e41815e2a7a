"""Llama-Nemotron. Its own code (DeciLM) offers only flash-attn or the plain product, so it gets fused attention here.

At 8,192 tokens the plain product needs 52 GB for one layer of the 49B model.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from omni.modules.families.family import Family
from omni.modules.families.layers import Layers, layers_of

_WINDOW_FIELDS = ("window_length", "prefill_sliding_window")


class DeciLMLayers(Layers):
    """The classes come from the model's repository, so they are known by name alone."""

    def patch(self, decoder: nn.Module) -> None:
        layers = [module for module in decoder.modules() if type(module).__name__ == "DeciLMAttention"]
        if not any(map(_has_window, layers)):
            for layer in layers:
                layer.__class__ = type("FusedDeciLMAttention", (_FusedAttention, type(layer)), {})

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
    """

    def forward(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        rotation = kwargs.get("position_embeddings")
        is_decoding = kwargs.get("past_key_value") is not None
        if is_decoding or not isinstance(rotation, tuple) or not torch.backends.cuda.flash_sdp_enabled():
            return super().forward(hidden_states, *args, **kwargs)
        query, key, value = (
            projection(hidden_states).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key = apply_rotary_pos_emb(query, key, *rotation)
        # Repeated by hand, because the only fused kernel for float32 cannot share keys between heads.
        key, value = (states.repeat_interleave(query.shape[1] // states.shape[1], dim=1) for states in (key, value))
        output = scaled_dot_product_attention(query, key, value, is_causal=True)
        return self.o_proj(output.transpose(1, 2).flatten(2)), None, None


def _has_window(layer: nn.Module) -> bool:
    settings = getattr(layer, "attention_config", None)
    return any(getattr(settings, name, None) for name in _WINDOW_FIELDS)
