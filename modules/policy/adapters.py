"""LoRA, through peft: where the adapters go, and what they add to each weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn

from omni.modules.distributed.gathering import full_shape, partitions_gathered
from omni.modules.distributed.seeds import run_seed
from omni.modules.errors import require
from omni.modules.families.layers import Experts, Layers
from omni.modules.families.transformers_compat import decoder_blocks
from omni.modules.settings.lora import LoRASettings

_NAME = "default"


class Adapters:
    """The low-rank adapters of one policy. They stay whole and in float32, whatever the weights do."""

    def __init__(
        self, model: nn.Module, decoder: nn.Module, layers: Layers, settings: LoRASettings, device: torch.device
    ) -> None:
        """Puts adapters into `decoder`, a part of `model`."""
        linears, stacks = _targets(decoder, layers, settings.targets)
        config = LoraConfig(
            r=settings.rank, lora_alpha=settings.alpha, target_modules=linears, target_parameters=stacks or None
        )
        with torch.random.fork_rng(devices=[]):  # all ranks must start alike
            torch.default_generator.manual_seed(run_seed())
            inject_adapter_in_model(config, decoder, _NAME)
        self.layers: dict[str, Any] = {}  # by the name of the weight that they adapt
        for name, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                self.layers[f"{base_name(name)}.{getattr(layer, 'parameter_name', 'weight')}"] = layer
                for factor in (layer.lora_A, layer.lora_B):
                    if factor[_NAME].weight.is_meta:  # for a plan or an export
                        factor.to_empty(device=device)
                    factor.to(device, torch.float32).requires_grad_(True)
                if isinstance(layer.get_base_layer(), Experts):
                    layer.__class__ = _ExpertsWrapper

    def factors(self, name: str) -> list[nn.Parameter]:
        """The two trained matrices that adapt that weight."""
        return [self.layers[name].lora_A[_NAME].weight, self.layers[name].lora_B[_NAME].weight]

    @torch.no_grad()
    def delta(self, name: str) -> Tensor:
        """What merging adds to that weight."""
        layer = self.layers[name]
        with partitions_gathered(self.factors(name)):
            if not isinstance(layer, ParamWrapper):
                return layer.get_delta_weight(_NAME)
            left, right, scale = layer.get_delta_factors(_NAME)
            return (left @ right).mul_(scale)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Within this block the policy is the model that the run started from."""
        # Not `enable_adapters`, which also changes what requires a gradient.
        for layer in self.layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer._disable_adapters = False


def base_name(name: str) -> str:
    """The name that a module or weight had before peft wrapped it."""
    return name.replace(".base_layer", "")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


class _ExpertsWrapper(ParamWrapper):
    """Leaves the adapting to the `Experts`. peft would do it before the call, when they are not gathered yet."""

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts = self.get_base_layer()
        others = experts.low_rank_changes
        experts.low_rank_changes = {**others, self.parameter_name: lambda: self.get_delta_factors(_NAME)}
        try:
            yield
        finally:
            experts.low_rank_changes = others


def _targets(decoder: nn.Module, layers: Layers, wanted: list[str] | None) -> tuple[list[str], list[str]]:
    """The linear layers, and the weights that stack several experts."""
    in_blocks = {module for block in decoder_blocks(decoder) for module in block.modules()}
    linears: dict[str, str] = {}
    stacks: dict[str, str] = {}
    refused = set()
    for name, module in decoder.named_modules():
        parent, _, kind = name.rpartition(".")
        if layers.bypasses_adapter(decoder.get_submodule(parent), kind):
            refused.add(kind)
        elif module in in_blocks and isinstance(module, nn.Linear):
            linears[name] = kind
        elif kind == "experts":
            own = module.named_parameters(name, recurse=False)
            stacks |= {path: kind for path, weight in own if len(full_shape(weight)) == 3}
    known = {*linears.values(), *stacks.values()}
    for kind in wanted or ():
        require(
            kind not in refused,
            f"model.lora.targets has `{kind}`, but Mamba's fused kernel reads that weight directly and would skip "
            "the adapter. Remove it; `in_proj` can be adapted.",
        )
        require(kind in known, f"model.lora.targets has `{kind}`, but this model has: {', '.join(sorted(known))}.")
    chosen = wanted or known
    return [name for name in linears if linears[name] in chosen], [name for name in stacks if stacks[name] in chosen]
