"""An attention cache for decoding that holds each prompt's keys and values once, whatever its number of rollouts.

Shapes: N prompts of L left-padded tokens, B rollouts, H key heads, Q query heads for each of them, D their width.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import DynamicCache

from omni.modules.errors import require
from omni.modules.policy.attention import Rule


@dataclass
class _Layer:
    """What one attention layer has seen so far."""

    prompts: list[Tensor]  # keys and values, whose widths may differ: [N, H, L, D]
    responses: list[Tensor]  # likewise: [B, H, room, D], written in place
    length: int = 0


class SharedKeys(DynamicCache):
    """The torch engine's cache. The decoder gets it as `shared_keys`, and as `past_key_values` for recurrent layers."""

    def __init__(self, config: Any, mask: Tensor, room: int) -> None:
        """`mask` [N, L] marks the prompts' tokens. Each rollout may add `room` more."""
        super().__init__(config=config)
        self._room = room
        self._attention: dict[int, _Layer] = {}
        self._cached_layers: set[int] = set()
        self._is_token = mask.bool()
        self._owners = torch.arange(len(mask), device=mask.device)  # each rollout's prompt
        self._places = torch.zeros_like(self._owners)  # its place among that prompt's rollouts
        self._widest = 1  # the most rollouts that any prompt has

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *_: Any, **__: Any) -> Any:
        """Nothing is stored here: only the attention function knows which keys a layer attends to."""
        self._cached_layers.add(layer_idx)
        return key_states, value_states

    def has_prompts(self, layer: int) -> bool:
        return layer in self._attention

    def add_prompts(self, layer: int, key: Tensor, value: Tensor, window: int | None) -> None:
        """A layer with a sliding `window` keeps only the end of each prompt."""
        seen = slice(None if window is None else -window, None)
        # In float32, because scores rounded to bf16 would differ from those of the trainer's fused kernels.
        prompts = [states[:, :, seen].float().contiguous() for states in (key, value)]
        self._attention[layer] = _Layer(prompts, [states[:, :, :0] for states in prompts])

    def reorder_cache(self, beam_idx: Tensor) -> None:
        """Keep these rollouts, in this order. Those of one prompt must be neighbours."""
        require(
            self._cached_layers <= self._attention.keys(),
            "This model's attention cannot share a prompt's keys. Set model.policy.share_prompts to never.",
        )
        super().reorder_cache(beam_idx)
        kept, self._owners, counts = self._owners[beam_idx].unique_consecutive(return_inverse=True, return_counts=True)
        first_rollouts = counts.cumsum(0) - counts
        self._places = torch.arange(len(beam_idx), device=beam_idx.device) - first_rollouts[self._owners]
        self._widest = int(counts.max())
        drops_prompts = len(kept) < len(self._is_token)
        self._is_token = self._is_token[kept]
        for layer in self._attention.values():
            layer.responses = [self._with_room(states[beam_idx, :, : layer.length]) for states in layer.responses]
            layer.prompts = [states[kept] for states in layer.prompts] if drops_prompts else layer.prompts

    def attend(self, index: int, query: Tensor, key: Tensor, value: Tensor, rule: Rule) -> Tensor:
        """For one new token of each rollout: [B, heads, 1, D] in, [B, 1, heads, D] out."""
        layer = self._attention[index]
        rollouts, heads, _, width = key.shape
        layer.responses[0][:, :, layer.length] = key[:, :, 0]
        layer.responses[1][:, :, layer.length] = value[:, :, 0]
        layer.length += 1
        kept = layer.prompts[0].shape[2]
        window = rule.window or kept + layer.length
        own = min(layer.length, window)  # how many keys of its response a rollout sees
        shared = min(kept, window - own)  # and how many of its prompt
        keys, values = (states[:, :, layer.length - own : layer.length] for states in layer.responses)
        prompt_keys, prompt_values = (states[:, :, kept - shared :] for states in layer.prompts)
        is_token = self._is_token[self._owners, self._is_token.shape[1] - shared :]
        with torch.autocast(query.device.type, enabled=False):
            queries = query.float().reshape(rollouts, heads, -1, width) * rule.scale
            on_prompt = self._by_rollout(self._by_prompt(queries) @ prompt_keys.mT)
            scores = torch.cat([on_prompt, queries @ keys.mT], dim=-1)
            is_visible = pad(is_token, (0, own), value=True)[:, None, None]
            weights = rule.weights(scores.flatten(1, 2)[:, :, None], is_visible).reshape(scores.shape)
            on_prompt, on_response = weights.split([shared, own], dim=-1)
            output = self._by_rollout(self._by_prompt(on_prompt) @ prompt_values) + on_response @ values
        return output.reshape(rollouts, 1, -1, value.shape[-1]).to(value.dtype).contiguous()  # layers may `view` it

    def _with_room(self, written: Tensor) -> Tensor:
        rollouts, heads, length, width = written.shape
        states = written.new_empty(rollouts, heads, self._room, width)
        states[:, :, :length] = written
        return states

    @property
    def _has_gaps(self) -> bool:
        """Some prompt has fewer rollouts than another. Only then is indexing needed."""
        return len(self._owners) < len(self._is_token) * self._widest

    def _by_prompt(self, rows: Tensor) -> Tensor:
        """[B, H, Q, X] to [N, H, widest * Q, X], so that one product serves all rollouts of a prompt."""
        if not self._has_gaps:
            return rows.unflatten(0, (-1, self._widest)).transpose(1, 2).flatten(2, 3)
        grid = rows.new_zeros(len(self._is_token), rows.shape[1], self._widest, *rows.shape[2:])
        grid[self._owners, :, self._places] = rows
        return grid.flatten(2, 3)

    def _by_rollout(self, grid: Tensor) -> Tensor:
        rows = grid.unflatten(2, (self._widest, -1)).transpose(1, 2)
        return rows[self._owners, self._places] if self._has_gaps else rows.flatten(0, 1)
