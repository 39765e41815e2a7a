"""Nemotron's Mamba layer, with a state that fans out from a prompt to its responses and keeps its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d, pad, softplus
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer

from omni.modules.distributed.context import Split
from omni.modules.families.layers import Mamba
from omni.modules.families.layers.branches import sequence_numbers, strip_padding, unpack
from omni.modules.families.nemotron.split_mamba import mix_over_team
from omni.modules.types.samples import Branches


class BranchingMamba(Mamba, NemotronHMamba2Mixer):
    """Runs each prompt once, and then all its responses as a batch that starts from the prompt's state."""

    can_split = True

    layer_idx: int
    time_step_limit: tuple[float, float]

    def forward(
        self,
        hidden_states: Tensor,
        branches: Sequence[Branches] | None = None,
        split: Split | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if split is not None:
            return mix_over_team(self, hidden_states, branches, split)
        mix: Callable[..., Tensor] = super().forward
        kwargs.pop("shared_keys", None)  # the fused kernels would get it
        if branches is None:
            return mix(hidden_states, **kwargs)
        row = hidden_states[0]
        outputs = []
        # The kernels take samples end to end, in one call. transformers' fallback would ignore their borders.
        lengths = tuple(length for group in branches if not group.prompt for length in group.responses)
        if lengths and row.is_cuda and not self.missing_kernels():
            borders = sequence_numbers(lengths, row.device)
            branches = [group for group in branches if group.prompt]
            if not branches:
                return mix(hidden_states, seq_idx=borders)
            alone, row = row.tensor_split([sum(lengths)])
            outputs.append(mix(alone[None], seq_idx=borders))
        for group, prompt, responses in unpack(row, branches):
            state = MambaState(self.layer_idx) if group.prompt else None
            if state:
                outputs.append(mix(prompt[None], cache_params=state))
            if responses is not None:
                # A single token would take the decoding kernel, which has no backward pass.
                responses = pad(responses, (0, 0, 0, 1)) if responses.shape[1] == 1 else responses
                mixed = mix(responses, cache_params=state and state.fan_out(len(responses)))
                outputs.append(strip_padding(mixed, group)[None])
        return torch.cat(outputs, dim=1)

    def without_kernels(self: Any, hidden: Tensor) -> Tensor:
        """Mamba's quadratic form, in which every token looks at each before it."""
        length = hidden.shape[1]
        gate, mixed, steps = self.in_proj(hidden).split([self.intermediate_size, self.conv_dim, self.num_heads], -1)
        padding = self.conv_kernel_size - 1
        mixed = conv1d(mixed.mT, self.conv1d.weight, self.conv1d.bias, padding=padding, groups=self.conv_dim)
        mixed = self.act(mixed[..., :length]).mT
        state_width = self.n_groups * self.ssm_state_size
        values, keys, queries = mixed.split([self.intermediate_size, state_width, state_width], -1)
        values = _by_head(values, self.num_heads)
        scores = _by_head(queries, self.n_groups) @ _by_head(keys, self.n_groups).mT
        scores = scores.repeat_interleave(self.num_heads // self.n_groups, dim=1)

        steps = softplus(steps + self.dt_bias).mT  # [B, heads, L]
        faded = (-self.A_log.exp()[:, None] * steps).cumsum(-1)
        is_later = torch.ones(length, length, dtype=torch.bool, device=hidden.device).triu(1)
        decay = (faded[..., :, None] - faded[..., None, :]).masked_fill(is_later, -torch.inf).exp()
        output = (scores * decay) @ (values * steps[..., None]) + self.D[:, None, None] * values
        return self.out_proj(self.norm(output.transpose(1, 2).flatten(2), gate))


class MambaState:
    """The part of a `Cache` that the Mamba mixer uses. The real one writes in place, which breaks gradients."""

    def __init__(self, layer: int, conv: Tensor | None = None, recurrent: Tensor | None = None) -> None:
        self._layer = layer
        self._conv = conv
        self._recurrent = recurrent
        self._resumes = conv is not None
        self.layers = {layer: SimpleNamespace(conv_states=[conv], recurrent_states=[recurrent], record_past=True)}

    def fan_out(self, count: int) -> MambaState:
        """The state from which `count` responses continue."""
        assert self._conv is not None and self._recurrent is not None
        return MambaState(self._layer, self._conv.expand(count, -1, -1), self._recurrent.repeat(count, 1, 1, 1))

    def has_previous_state(self, layer_idx: int) -> bool:
        return self._resumes

    def update_conv_state(self, inputs: Tensor, layer_idx: int, conv_kernel_size: int) -> Tensor:
        if self._conv is not None:  # [B, channels, L], with the channels adjacent in memory as the kernels prefer
            inputs = torch.cat([self._conv.mT, inputs.mT], dim=1).mT
        self._conv = inputs[..., -conv_kernel_size:]
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self._recurrent = state


def _by_head(states: Tensor, heads: int) -> Tensor:
    """[B, L, heads * width] to [B, heads, L, width]."""
    return states.unflatten(-1, (heads, -1)).transpose(1, 2)
