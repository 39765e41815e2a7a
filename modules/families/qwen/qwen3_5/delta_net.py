"""Qwen's gated delta-net layer, with a state that fans out from a prompt to its responses and keeps its gradient."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import transformers
from torch import Tensor, nn

from omni.modules.distributed.context import Split
from omni.modules.errors import require
from omni.modules.families.layers import Recurrent
from omni.modules.families.qwen.qwen3_5 import delta_rule
from omni.modules.families.qwen.qwen3_5.delta_heads import DeltaHeads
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
    can_split = True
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
        split: Split | None = None,
        **_: Any,
    ) -> Tensor:
        if attention_mask is not None:  # no projection has a bias, so padding on the left then leaves the state empty
            hidden_states = hidden_states * attention_mask[..., None].to(hidden_states.dtype)
        inputs, gate, rates = self.project(hidden_states)
        if split is not None:
            output = self._mix_over_team(inputs, rates, branches, split)
        elif branches is None and cache_params is not None:
            output = self._mix_from_cache(inputs, rates, cache_params)
        else:
            output = self._all_heads.mix(inputs, rates, branches)
        return self.out_proj(delta_rule.gated_norm(self.norm, output, gate.reshape(output.shape)).flatten(2))

    def without_kernels(self: Any, hidden: Tensor) -> Tensor:
        inputs, gate, rates = self.project(hidden)
        mixed = delta_rule.plain_convolution(inputs, self.conv1d.weight)
        output = delta_rule.quadratic_form(self._all_heads.steps(mixed, rates))
        return self.out_proj(self.norm(output, gate.reshape(output.shape)).flatten(2))

    def _mix_from_cache(self, inputs: Tensor, rates: Tensor, cache: Any) -> Tensor:
        """Continue the rows of transformers' `cache`, and leave their new states in it."""
        resumes = cache.has_previous_state(self.layer_idx)
        state = cache.layers[self.layer_idx].recurrent_states[0] if resumes else None
        with_past = cache.update_conv_state(inputs.mT, self.layer_idx, conv_kernel_size=self.conv_kernel_size).mT
        mixed = delta_rule.convolve(with_past, self.conv1d.weight)[:, -inputs.shape[1] :]
        output, state = delta_rule.run_rows(self._all_heads.steps(mixed, rates), state)
        cache.update_recurrent_state(state, self.layer_idx)
        return output

    def _mix_over_team(
        self, inputs: Tensor, rates: Tensor, branches: Sequence[Branches] | None, split: Split
    ) -> Tensor:
        """This rank's tokens in and out. In between, it runs whole rows on its share of the heads."""
        key_heads = self.key_dim // self.head_k_dim
        heads = split.heads(self.value_dim // self.head_v_dim, key_heads)
        channels = [(key_heads, self.head_k_dim)] * 2 + [(heads.count, self.head_v_dim)]  # queries, keys and values
        inputs, by_head = heads.whole_channels(inputs, channels, rates.unflatten(-1, (2, -1)).mT)
        own = DeltaHeads(
            convolution=heads.own_channels(self.conv1d.weight, channels),
            log_rates=heads.own(self.A_log),
            step_bias=heads.own(self.dt_bias),
            key_width=self.head_k_dim,
            value_width=self.head_v_dim,
        )
        return heads.own_tokens(own.mix(inputs, by_head.mT.flatten(2), branches))

    @property
    def _all_heads(self) -> DeltaHeads:
        return DeltaHeads(self.conv1d.weight, self.A_log, self.dt_bias, self.head_k_dim, self.head_v_dim)
