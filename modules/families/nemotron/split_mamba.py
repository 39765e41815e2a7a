"""Nemotron's Mamba layer under context parallelism: each rank convolves and scans whole rows for some of the heads.

The projections and the gated norm treat each token alone, and so stay with a rank's own tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.models.nemotron_h import modeling_nemotron_h as kernels  # the fused ones, where they are installed

from omni.modules.distributed.context import Channels, Heads, Split, cut_by_heads
from omni.modules.families.layers.branches import strip_padding, unpack
from omni.modules.types.samples import Branches


def mix_over_team(mixer: Any, hidden: Tensor, branches: Sequence[Branches] | None, split: Split) -> Tensor:
    """What transformers' `mixer` would give for this rank's tokens `hidden` [B, P, width], if it saw whole rows."""
    heads = split.heads(mixer.num_heads, mixer.n_groups)
    channels = [(mixer.num_heads, mixer.head_dim), *[(mixer.n_groups, mixer.ssm_state_size)] * 2]  # x, B and C
    gate, inputs, steps = mixer.in_proj(hidden).split([mixer.intermediate_size, mixer.conv_dim, mixer.num_heads], -1)
    inputs, steps = heads.whole_channels(inputs, channels, steps[..., None])
    steps = steps.flatten(2)
    own = _OwnHeads(mixer, heads, channels)
    output = own.run(inputs, steps)[0] if branches is None else own.run_branches(inputs[0], steps[0], branches)
    normed = mixer.norm(heads.own_tokens(output).flatten(2), gate)
    return mixer.out_proj(normed.to(hidden.dtype))


class _Past(NamedTuple):
    """What rows leave to those that continue them."""

    inputs: Tensor  # [B, tokens, channels]: the last ones of the convolution
    state: Tensor  # [B, heads, width, state size]


class _OwnHeads:
    """One rank's share of a mixer's weights, and the kernels that run whole rows on them."""

    def __init__(self, mixer: Any, heads: Heads, channels: Channels) -> None:
        self._mixer = mixer
        self._weight = heads.own_channels(mixer.conv1d.weight.squeeze(1), channels)
        self._bias = None if mixer.conv1d.bias is None else heads.own_channels(mixer.conv1d.bias, channels)
        self._decay = -heads.own(mixer.A_log).float().exp()
        self._skip = heads.own(mixer.D)
        self._step_bias = heads.own(mixer.dt_bias)

    def run_branches(self, inputs: Tensor, steps: Tensor, branches: Sequence[Branches]) -> Tensor:
        """One packed row: [L, channels] and [L, heads] in, [1, L, heads, width] out."""
        outputs = []
        streams = zip(unpack(inputs, branches), unpack(steps, branches), strict=True)
        for (group, prompt, responses), (_, prompt_steps, response_steps) in streams:
            past = None
            if group.prompt:
                output, past = self.run(prompt[None], prompt_steps[None])
                outputs.append(output[0])
            if responses is not None and response_steps is not None:
                outputs.append(strip_padding(self.run(responses, response_steps, past)[0], group))
        return torch.cat(outputs)[None]

    def run(self, inputs: Tensor, steps: Tensor, past: _Past | None = None) -> tuple[Tensor, _Past]:
        """[B, L, channels] and [B, L, heads] in, [B, L, heads, width] out. All rows continue the one of `past`."""
        mixer = self._mixer
        rows, length, heads = steps.shape
        if past is not None:
            inputs = torch.cat([past.inputs.expand(rows, -1, -1), inputs], dim=1)
        mixed = kernels.causal_conv1d_fn(inputs.mT, self._weight, self._bias, activation=mixer.activation)
        groups = (inputs.shape[-1] - heads * mixer.head_dim) // (2 * mixer.ssm_state_size)
        channels = [(heads, mixer.head_dim), *[(groups, mixer.ssm_state_size)] * 2]
        values, keys, queries = cut_by_heads(mixed.mT[:, -length:], channels, dim=2)
        output, state = kernels.mamba2_chunk_scan(
            values,
            steps,
            self._decay,
            keys,
            queries,
            chunk_size=mixer.chunk_size,
            D=self._skip,
            z=None,
            dt_bias=self._step_bias,
            dt_softplus=True,
            dt_limit=mixer.time_step_limit,
            initial_states=None if past is None else past.state.repeat(rows, 1, 1, 1),
            return_final_states=True,
        )
        return output, _Past(inputs[:, -mixer.conv_kernel_size :], state)
