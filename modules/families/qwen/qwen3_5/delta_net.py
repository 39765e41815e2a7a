"""Qwen's gated delta-net layer, with a state that fans out from a prompt to its responses and keeps its gradient."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.functional import softplus

from omni.modules.errors import require
from omni.modules.families.layers import Recurrent
from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.families.qwen.qwen3_5.delta_rule import Steps
from omni.modules.types import Arguments
from omni.modules.types.samples import Branches


class Projected(NamedTuple):
    """What the input projections make of each token, [B, L, width]."""

    inputs: Tensor  # of the convolution: queries, keys and values
    gate: Tensor  # of the output
    rates: Tensor  # for each head the logit of its strength, and then for each that of its time step


class DeltaNet(Recurrent):
    """Runs a packed row without padding: first all prompts and whole samples, then the responses from their states.

    List it before transformers' class, whose weights it runs and whose `forward` it replaces.
    """

    title = "gated delta-net"
    kernel_packages: ClassVar = delta_rule.KERNELS
    pads_responses = False

    chunk_size = delta_rule.CHUNK
    layer_idx: int
    key_dim: int
    value_dim: int
    head_k_dim: int
    head_v_dim: int
    conv_kernel_size: int
    conv1d: nn.Conv1d
    out_proj: nn.Linear
    A_log: Tensor
    dt_bias: Tensor

    @classmethod
    def engine_arguments(cls, config: Any, dtype: torch.dtype, on_gpu: bool) -> Arguments:
        require(
            dtype != torch.float32,
            "vLLM cannot compute this model's gated delta-net layers in float32. Set --trainer.precision bf16-mixed, "
            "or use --model.engine torch.",
        )
        widths = {config.linear_key_head_dim, config.linear_value_head_dim}
        require(
            on_gpu or widths in ({64}, {128}),
            "On a CPU, vLLM computes gated delta-net layers only if their keys and values are both 64 or both 128 "
            f"wide, and this model's are {' and '.join(map(str, sorted(widths)))}. Use --model.engine torch.",
        )
        # FlashInfer's kernel, which vLLM prefers, is compiled at the first request, and that needs nvcc.
        return super().engine_arguments(config, dtype, on_gpu) | ({"gdn_prefill_backend": "triton"} if on_gpu else {})

    @classmethod
    def example(cls, device: torch.device) -> Recurrent:
        from omni.modules.families.qwen.qwen3_5.mixers import random_mixer

        config = transformers.Qwen3_5TextConfig(hidden_size=64, linear_num_key_heads=2, linear_num_value_heads=4)
        return random_mixer(config, device)

    @property
    def state_size(self) -> int:
        return self.head_k_dim * self.value_dim

    @property
    def inner_activations(self) -> int:
        return self.state_size // self.chunk_size  # the backward kernels hold a state for each chunk

    def project(self: Any, hidden: Tensor) -> Projected:
        rates = torch.cat([self.in_proj_b(hidden), self.in_proj_a(hidden)], dim=-1)
        return Projected(self.in_proj_qkv(hidden), self.in_proj_z(hidden), rates)

    def forward(
        self,
        hidden_states: Tensor,
        cache_params: Any = None,
        attention_mask: Tensor | None = None,
        branches: Sequence[Branches] | None = None,
        **_: Any,
    ) -> Tensor:
        if attention_mask is not None:  # no projection has a bias, so padding on the left then leaves the state empty
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        inputs, gate, rates = self.project(hidden_states)
        if branches is not None:
            output = self._mix_branches(inputs[0], rates[0], branches)
        elif cache_params is not None:
            output = self._mix_from_cache(inputs, rates, cache_params)
        else:
            mixed = delta_rule.convolve(inputs, self.conv1d.weight)
            output = delta_rule.run_rows(self._steps(mixed, rates), None)[0]
        return self.out_proj(delta_rule.gated_norm(self.norm, output, gate.reshape(output.shape)).flatten(2))

    def without_kernels(self: Any, hidden: Tensor) -> Tensor:
        inputs, gate, rates = self.project(hidden)
        mixed = delta_rule.plain_convolution(inputs, self.conv1d.weight)
        output = delta_rule.quadratic_form(self._steps(mixed, rates))
        return self.out_proj(self.norm(output, gate.reshape(output.shape)).flatten(2))

    def _mix_from_cache(self, inputs: Tensor, rates: Tensor, cache: Any) -> Tensor:
        """Continue the rows of transformers' `cache`, and leave their new states in it."""
        resumes = cache.has_previous_state(self.layer_idx)
        state = cache.layers[self.layer_idx].recurrent_states[0] if resumes else None
        with_past = cache.update_conv_state(inputs.mT, self.layer_idx, conv_kernel_size=self.conv_kernel_size).mT
        mixed = delta_rule.convolve(with_past, self.conv1d.weight)[:, -inputs.shape[1] :]
        output, state = delta_rule.run_rows(self._steps(mixed, rates), state)
        cache.update_recurrent_state(state, self.layer_idx)
        return output

    def _mix_branches(self, inputs: Tensor, rates: Tensor, branches: Sequence[Branches]) -> Tensor:
        """[L, width] in, [1, L, heads, width] out."""
        lengths, prompt_of = _sequences(branches)
        mixed = self._convolve_each(inputs.split(lengths), prompt_of)
        own_rates = rates.split(lengths)
        outputs: dict[int, Tensor] = {}

        def run(sequences: list[int], states: Tensor | None) -> Tensor:
            joined = (torch.cat([part[index] for index in sequences])[None] for part in (mixed, own_rates))
            own_lengths = tuple(lengths[index] for index in sequences)
            output, states = delta_rule.run_packed(self._steps(*joined), own_lengths, states)
            outputs.update(zip(sequences, output.split(own_lengths, dim=1), strict=True))
            return states

        starters = [index for index in range(len(lengths)) if index not in prompt_of]
        state_of = dict(zip(starters, run(starters, None), strict=True))
        if prompt_of:
            run(list(prompt_of), torch.stack([state_of[prompt] for prompt in prompt_of.values()]))
        return torch.cat([outputs[index] for index in range(len(lengths))], dim=1)

    def _convolve_each(self, sequences: Sequence[Tensor], prompt_of: dict[int, int]) -> Sequence[Tensor]:
        """Convolve all in one row, in which each comes after what it may see: its prompt's last tokens, or zeros."""
        reach = self.conv_kernel_size - 1
        zeros = sequences[0].new_zeros(reach, sequences[0].shape[1])
        ends = {prompt: torch.cat([zeros, sequences[prompt][-reach:]])[-reach:] for prompt in set(prompt_of.values())}
        pieces = []
        for index, sequence in enumerate(sequences):
            pieces += [ends[prompt_of[index]] if index in prompt_of else zeros, sequence]
        row = delta_rule.convolve(torch.cat(pieces)[None], self.conv1d.weight).squeeze(0)
        return row.split([len(piece) for piece in pieces])[1::2]

    def _steps(self, mixed: Tensor, rates: Tensor) -> Steps:
        query, key, value = mixed.split([self.key_dim, self.key_dim, self.value_dim], dim=-1)
        strength, time_step = rates.float().chunk(2, dim=-1)
        return Steps(
            query=query.unflatten(-1, (-1, self.head_k_dim)),
            key=key.unflatten(-1, (-1, self.head_k_dim)),
            value=value.unflatten(-1, (-1, self.head_v_dim)),
            log_decay=-self.A_log.float().exp() * softplus(time_step + self.dt_bias),
            strength=strength.sigmoid().to(value.dtype),
        )


def _sequences(branches: Sequence[Branches]) -> tuple[list[int], dict[int, int]]:
    """The lengths of a row's sequences, in order. And for the index of each that continues a prompt, the prompt's."""
    lengths: list[int] = []
    prompt_of: dict[int, int] = {}
    for group in branches:
        if group.prompt:
            prompt = len(lengths)
            lengths.append(group.prompt)
            prompt_of |= {prompt + 1 + number: prompt for number in range(len(group.responses))}
        lengths += group.responses
    return lengths, prompt_of
