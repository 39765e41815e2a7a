"""LoRA, through peft: the adapters of a policy, and what they add to each weight."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model
from peft.tuners.lora.layer import LoraLayer, ParamWrapper
from torch import Tensor, nn

from omni.modules.distributed.gathering import partitions_gathered
from omni.modules.distributed.seeds import run_seed
from omni.modules.errors import OmniError, require
from omni.modules.families.layers import Experts, Layers
from omni.modules.families.loading.adapter_targets import Target, chosen_targets
from omni.modules.families.loading.peft_folder import MERGE, Factors, PeftFolder
from omni.modules.families.transformers_compat import conventional_routers
from omni.modules.settings.lora import LoRASettings

_NAME = "default"
_INITIAL = "initial"  # peft's name for the adapter from which the run began, while the reference runs


class Adapters:
    """The low-rank adapters of one policy. They stay whole and in float32, whatever the weights do."""

    def __init__(
        self,
        model: nn.Module,
        decoder: nn.Module,
        layers: Layers,
        settings: LoRASettings,
        device: torch.device,
        freeze_router: bool = False,
    ) -> None:
        """Puts adapters into `decoder`, a part of `model`."""
        self.settings = settings
        targets = chosen_targets(model, decoder, layers, settings.targets)
        require(
            targets,
            f"The layers of models of type {layers.config.model_type} have no linear part that takes an adapter. "
            "Set model.lora.rank to 0.",
        )
        self.targets = _outside_routers(targets, model, layers.routers(decoder), freeze_router)
        prefix = next(f"{name}." for name, module in model.named_modules() if module is decoder).lstrip(".")
        config = LoraConfig(
            r=settings.rank,
            lora_alpha=settings.alpha,
            target_modules=[target.name.removeprefix(prefix) for target in self.targets if not target.is_stack],
            target_parameters=[target.name.removeprefix(prefix) for target in self.targets if target.is_stack] or None,
        )
        with torch.random.fork_rng(devices=[]):  # all ranks must start alike
            torch.default_generator.manual_seed(run_seed())
            inject_adapter_in_model(config, decoder, _NAME)
        self.layers: dict[str, Any] = {}  # by the name of the weight that they adapt
        self.paths: dict[str, str] = {}  # by the same name: where the layer stands in the model, and in a peft folder
        self._initial: dict[str, Factors] = {}  # in host memory, if the run began from an adapter
        for path, layer in model.named_modules():
            if isinstance(layer, LoraLayer):
                name = f"{base_name(path)}.{getattr(layer, 'parameter_name', 'weight')}"
                self.layers[name] = layer
                self.paths[name] = path
        for layer in self.layers.values():
            for factor in (layer.lora_A, layer.lora_B):
                if factor[_NAME].weight.is_meta:  # for a plan or an export
                    factor.to_empty(device=device)
                factor.to(device, torch.float32).requires_grad_(True)
            layer.lora_dropout[_NAME] = _Dropout()
            if isinstance(layer, ParamWrapper):
                layer.__class__ = _ExpertsWrapper if isinstance(layer.get_base_layer(), Experts) else _StackWrapper
        # The model may be moved later. A buffer goes with it and, unlike a weight, is never offloaded.
        self._marked = next(iter(self.layers.values())).lora_dropout[_NAME]
        self._marked.register_buffer("marker", torch.zeros(1, device=device), persistent=False)

    @property
    def _device(self) -> torch.device:
        """Where the model computes now."""
        return self._marked.marker.device

    def factors(self, name: str) -> list[nn.Parameter]:
        """The two trained matrices that adapt that weight."""
        return [self.layers[name].lora_A[_NAME].weight, self.layers[name].lora_B[_NAME].weight]

    @torch.no_grad()
    def start_from(self, adapter: PeftFolder) -> None:
        """Take the values of a saved adapter, whose settings these are. Call it before the adapters are sharded."""
        stored_names = {target.name: target.stored_name for target in self.targets}
        for name, path in self.paths.items():
            saved = adapter.factors.get(path) or adapter.factors.get(stored_names.get(path, ""))
            if saved is None or [values.shape for values in saved] != [factor.shape for factor in self.factors(name)]:
                raise OmniError(
                    f"The adapter of {name} in {adapter.name} is missing, or does not fit {adapter.base}. {MERGE}"
                )
            for factor, values in zip(self.factors(name), saved, strict=True):
                factor.copy_(values)
            self._initial[name] = saved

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
    def dropping_out(self, seed: int) -> Iterator[None]:
        """Within this block, passes with gradients have dropout. Its masks depend on `seed` and on nothing before."""
        gpus = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
            self._set_dropout(self.settings.dropout)
            try:
                yield
            finally:
                self._set_dropout(0.0)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        """Within this block the policy is its base model."""
        # Not `enable_adapters`, which also changes what requires a gradient.
        for layer in self.layers.values():
            layer._disable_adapters = True
        try:
            yield
        finally:
            for layer in self.layers.values():
                layer._disable_adapters = False

    @contextmanager
    def as_at_the_start(self) -> Iterator[None]:
        """Within this block the policy is the model that the run started from, for passes without gradients."""
        if not self._initial:
            with self.switched_off():
                yield
            return
        try:
            for name, layer in self.layers.items():
                first, second = (_FixedFactor(values.to(self._device, torch.float32)) for values in self._initial[name])
                layer.lora_A[_INITIAL] = first
                layer.lora_B[_INITIAL] = second
                layer.lora_dropout[_INITIAL] = nn.Identity()
                layer.scaling[_INITIAL] = layer.scaling[_NAME]
                layer._active_adapter = [_INITIAL]
            yield
        finally:
            for layer in self.layers.values():
                layer._active_adapter = [_NAME]
                for by_adapter in (layer.lora_A, layer.lora_B, layer.lora_dropout, layer.scaling):
                    if _INITIAL in by_adapter:
                        del by_adapter[_INITIAL]

    def _set_dropout(self, share: float) -> None:
        for layer in self.layers.values():
            layer.lora_dropout[_NAME].share = share


def base_name(name: str) -> str:
    """The name that a module or weight had before peft wrapped it."""
    return name.replace(".base_layer", "")


def is_adapter(name: str) -> bool:
    return ".lora_" in name


def _outside_routers(targets: list[Target], model: nn.Module, routers: list[nn.Module], frozen: bool) -> list[Target]:
    """Leave out a router that is a linear layer but returns its choice too, and all parts of `frozen` ones."""
    left_out = {part for router in routers for part in (router.modules() if frozen else conventional_routers(router))}
    kept = [target for target in targets if target.is_stack or model.get_submodule(target.name) not in left_out]
    require(kept, "model.lora.targets names only routers, which take no adapter here. Name other layers.")
    return kept


class _Dropout(nn.Module):
    """In place of torch's, which goes by the training mode. The policy is in that mode for all its passes."""

    share = 0.0

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.dropout(inputs, self.share) if self.share and torch.is_grad_enabled() else inputs


class _FixedFactor(nn.Module):
    """A factor whose weight is no parameter, so that no optimizer, checkpoint or sharding sees it."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, inputs: Tensor) -> Tensor:
        return nn.functional.linear(inputs, self.weight)


class _StackWrapper(ParamWrapper):
    """Gives dropout to experts. Their adapters are added to the weights, so a pass's tokens share one mask."""

    def get_delta_factors(self, adapter_name: str) -> tuple[Tensor, Tensor, float]:
        left, right, scale = super().get_delta_factors(adapter_name)
        dropout = self.lora_dropout[adapter_name]
        if not getattr(dropout, "share", 0.0):
            return left, right, scale
        if self._did_swap_in_out_features:  # the stack is [experts, outputs, inputs]
            return left, right * dropout(torch.ones_like(right[:, :1])), scale
        return left * dropout(torch.ones_like(left[:, :, :1])), right, scale


class _ExpertsWrapper(_StackWrapper):
    """Leaves the adapting to the `Experts`. peft would do it before the call, when they are not gathered yet."""

    @contextmanager
    def _activate_lora(self, active_adapters: list[str]) -> Iterator[None]:
        experts = self.get_base_layer()
        others = experts.low_rank_changes
        (active,) = active_adapters
        experts.low_rank_changes = {**others, self.parameter_name: lambda: self.get_delta_factors(active)}
        try:
            yield
        finally:
            experts.low_rank_changes = others
