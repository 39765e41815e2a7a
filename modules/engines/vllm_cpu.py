"""Supplies what the CPU worker of vLLM 0.32 lacks, and mends what it computes wrongly."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn


@cache
def patch_cpu_worker() -> None:
    """Call this before the model is built."""
    _add_cpu_relu2_experts()
    _pack_heads_for_cpu_rotation()
    _split_cpu_mamba_prefills()
    _spare_cpu_generators_in_split_prefills()
    _override_triton_kernels_once()


def _override_triton_kernels_once() -> None:
    """Every further engine of a process would search all loaded modules again, and wrap the overrides in new ones."""
    from vllm.platforms.cpu import CpuPlatform

    CpuPlatform.register_triton_kernel_overrides = staticmethod(cache(CpuPlatform.register_triton_kernel_overrides))


def _pack_heads_for_cpu_rotation() -> None:
    """Where heads have an axis of their own, as in latent attention, the CPU's rotary kernel turns only the first."""
    from vllm.model_executor.layers.rotary_embedding.base import RotaryEmbedding

    rotate = RotaryEmbedding.forward_cpu

    def rotate_packed(rotary: Any, positions: Tensor, query: Tensor, key: Tensor | None = None) -> Any:
        if query.ndim != 3 or positions.ndim != 1 or key is None:
            return rotate(rotary, positions, query, key)
        rotated_query, rotated_key = rotate(rotary, positions, query.flatten(1), key.flatten(1))
        return rotated_query.view(query.shape), rotated_key.view(key.shape)

    RotaryEmbedding.forward_cpu = rotate_packed


def _split_cpu_mamba_prefills() -> None:
    """Make the prefix cache end a pass where it needs a state, which the CPU scan cannot return from within one."""
    from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

    del MambaMixer2.get_kv_cache_spec  # it only adds that claim to its base class's


def _spare_cpu_generators_in_split_prefills() -> None:
    """Let a seeded request's prefill span several passes, without that changing its random numbers.

    vLLM samples a token after every pass, discards it if the prompt is unfinished, and winds the request's generator
    back. A CPU's generator cannot be wound back, so it is put aside for such a pass.
    """
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    sample_tokens = CPUModelRunner.sample_tokens

    def sample_sparing_generators(runner: Any, *arguments: Any, **options: Any) -> Any:
        generators = runner.input_batch.generators  # by row; the sampler reads this very dictionary
        spared = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
        try:
            return sample_tokens(runner, *arguments, **options)
        finally:
            generators.update(spared)

    CPUModelRunner.sample_tokens = sample_sparing_generators


def _add_cpu_relu2_experts() -> None:
    """Add experts without a gate, which the CPU build lacks. Routing and loading stay vLLM's own."""
    from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
    from vllm.model_executor.layers.fused_moe.experts import cpu_moe

    validate = FusedMoEConfig.__post_init__

    def validate_except_platform(config: Any) -> None:
        try:
            validate(config)
        except NotImplementedError as error:  # raised by its last statement
            if config.is_act_and_mul or "is_act_and_mul" not in str(error):
                raise

    class SquaredReluExperts(cpu_moe.CPUUnquantizedExperts):
        @staticmethod
        def _supports_no_act_and_mul() -> bool:
            return True

        @staticmethod
        def _supports_activation(activation: Any) -> bool:
            return activation.value == "relu2_no_mul"

        def process_weights_after_loading(self, layer: nn.Module) -> None:
            """The weights stay unpacked."""

        def apply(
            self,
            output: Tensor,
            hidden_states: Tensor,
            w1: Tensor,
            w2: Tensor,
            topk_weights: Tensor,
            topk_ids: Tensor,
            **_: Any,
        ) -> None:
            gates = topk_weights.new_zeros(len(hidden_states), len(w1)).scatter_(1, topk_ids.long(), topk_weights)
            total = torch.zeros_like(hidden_states, dtype=torch.float32)
            for gate, up, down in zip(gates.T, w1, w2, strict=True):
                routed = gate != 0
                activated = nn.functional.linear(hidden_states[routed], up).relu().square()
                total[routed] += gate[routed, None] * nn.functional.linear(activated, down)
            output.copy_(total)

    FusedMoEConfig.__post_init__ = validate_except_platform
    # The list of candidates is fixed, so take the place of the one for POWER processors.
    cpu_moe.PowerCPUUnquantizedExperts = SquaredReluExperts
