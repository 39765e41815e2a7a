"""Works around the faults of vLLM 0.32 that show only when it loads weights a second time.

For a reload, vLLM puts a placeholder without memory in the place of each parameter, and collects what is given to the
placeholder's `weight_loader`. A model that copies into its parameters itself keeps its old weights, and reports them as
loaded.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any

from torch import Tensor, nn

from omni.modules.engines.manifest import Weights

_STACKS = ("w13_weight", "w2_weight", "w13_bias", "w2_bias")


def lost_parameters(model: nn.Module, reported: Iterable[str]) -> set[str]:
    """During a reload: those of the parameters `reported` as loaded whose values went into a placeholder."""
    from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

    reported = set(reported)
    lost = set()
    for name, parameter in model.named_parameters():
        if parameter.is_meta and name in reported:
            owner, _, attribute = name.rpartition(".")
            collected = get_layerwise_info(model.get_submodule(owner)).loaded_weights
            if all(given != attribute for given, _ in collected):
                lost.add(name)
    return lost


@cache
def reload_gpt_oss() -> None:
    """Make a reload reach gpt-oss's experts and attention sinks, which vLLM copies into the placeholders."""
    from vllm.model_executor.model_loader.reload import meta
    from vllm.model_executor.models.gpt_oss import GptOssModel

    meta.SKIP_LOAD_TENSORS.add("sinks")  # these stay in place, as biases do
    meta.SKIP_TENSORS.add("sinks")
    load = GptOssModel.load_weights
    GptOssModel.load_weights = lambda model, weights: load(model, _expert_by_expert(weights))


def _expert_by_expert(weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """vLLM gives a single expert to the `weight_loader`. A whole stack it copies itself."""
    for name, tensor in weights:
        experts, _, kind = name.rpartition(".")
        if experts.endswith(".experts") and kind in _STACKS:
            yield from ((f"{experts}.{index}.{kind}", one) for index, one in enumerate(tensor))
        else:
            yield name, tensor


@cache
def repack_cpu_experts() -> None:
    """Put reloaded experts into the layout that the CPU kernel reads. vLLM does so for the first weights alone."""
    from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod

    set_up = UnquantizedFusedMoEMethod._setup_kernel

    def set_up_and_repack(method: Any, layer: nn.Module, w13: Tensor, w2: Tensor) -> None:
        is_reload = method.moe_kernel is not None
        set_up(method, layer, w13, w2)
        if is_reload:
            method.moe_kernel.fused_experts.process_weights_after_loading(layer)

    UnquantizedFusedMoEMethod._setup_kernel = set_up_and_repack
