"""Everything that works around transformers 5.19 or leans on its internals."""

from __future__ import annotations

import importlib
import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import NemotronH_Omni_Reasoning_V3, NemotronH_Omni_Reasoning_V3_Config
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    MergeModulelist,
    convert_and_load_state_dict_in_model,
    revert_weight_conversion,
)
from transformers.distributed.tensor_parallel import apply_expert_parallelism
from transformers.integrations.moe import _grouped_linear
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_utils import LoadStateDictConfig
from transformers.models.nemotron_h.modeling_nemotron_h import (
    NemotronHExperts,
    NemotronHMamba2Mixer,
    NemotronHTopkRouter,
)

from omni.modules.errors import require

NATIVE_OMNI_LABEL = "nemotron_h_omni"
RELEASED_OMNI_LABEL = "NemotronH_Nano_Omni_Reasoning_V3"

# The released weights lack a constant that the config gives, and have two that the image processor applies. The load
# report would list them as if they mattered.
NemotronH_Omni_Reasoning_V3._keys_to_ignore_on_load_missing += [r"vision_model\.summary_idxs$"]
NemotronH_Omni_Reasoning_V3._keys_to_ignore_on_load_unexpected += [r"input_conditioner\.norm_"]


def native_omni_config(fields: Mapping[str, Any]) -> Any:
    """The native config for a `config.json` under either label, with every pointer to remote code removed."""
    cleaned = {
        name: _without(value, "auto_map", "model_type") if name.endswith("_config") and value else value
        for name, value in _without(fields, "auto_map", "model_type", "architectures").items()
    }
    # The config refuses a vision tower that does not repeat this value.
    cleaned["vision_config"].setdefault("video_temporal_patch_size", cleaned.get("video_temporal_patch_size", 2))
    return NemotronH_Omni_Reasoning_V3_Config(**cleaned)


def match_engine_numerics(model: nn.Module) -> None:
    """Remove the differences between a training forward pass and the one that sampled."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        if isinstance(getattr(module, "attention_dropout", None), float):
            module.attention_dropout = 0.0  # type: ignore[assignment]
        if isinstance(module, NemotronHMamba2Mixer):
            # 5.19 clamps the time step at its initialisation bound in prefill only; vLLM never does.
            module.time_step_limit = (0.0, float("inf"))
        if type(module) is NemotronHTopkRouter:
            module.__class__ = Float32Router
        if type(module) is nn.BatchNorm1d and module.track_running_stats:
            module.__class__ = Float32BatchNorm
        if type(module) is NemotronHExperts:
            module.__class__ = AdaptableExperts
            module.low_rank_changes = {}  # type: ignore[assignment]


class Float32Router(NemotronHTopkRouter):
    """Autocast would undo the router's own casts, and rounding changes which experts are chosen."""

    def forward(self, hidden_states: Tensor) -> Any:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states)


class Float32BatchNorm(nn.BatchNorm1d):
    """For a trained audio tower: FSDP hands it bf16 weights, which torch refuses beside float32 statistics."""

    def forward(self, input: Tensor) -> Tensor:
        weight = None if self.weight is None else self.weight.float()
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.batch_norm(input, self.running_mean, self.running_var, weight, bias, eps=self.eps)


class AdaptableExperts(NemotronHExperts):
    """Casts and adapts the weights at the last moment, when they are gathered and are this rank's experts alone."""

    low_rank_changes: dict[str, Callable[[], tuple[Tensor, Tensor, float]]]  # by weight: all experts' factors, a scale
    first_expert = 0

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        weights = dict(self._parameters)
        device = self.up_proj.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.up_proj.dtype
        try:
            for name, stored in weights.items():
                weight = stored.to(dtype)  # autocast does not reach grouped products
                if name in self.low_rank_changes:
                    left, right, scale = self.low_rank_changes[name]()
                    own = slice(self.first_expert, self.first_expert + len(weight))
                    weight = torch.baddbmm(weight, left[own], right[own], alpha=scale)
                self._parameters[name] = weight
            # The answer has the dtype of the input, and a rank without tokens gets a stand-in made by `sum`, which
            # CUDA's autocast runs in float32. That rank would then wait for twice the bytes that its peers send.
            return super().forward(*args, **kwargs).to(dtype)
        finally:
            self._parameters.update(weights)


def grouped_linear(tokens: Tensor, weights: Tensor, counts: Sequence[int]) -> Tensor:
    """The product that `grouped_experts` uses: each of `weights` [experts, out, in] takes its count of `tokens`."""
    offsets = torch.tensor(counts, device=tokens.device).cumsum(0, dtype=torch.int32)
    return _grouped_linear(tokens, weights, offsets)


def keeps_float32(module: nn.Module) -> bool:
    """Whether a module's own weights must not be rounded: a router's, and Mamba's decay, time step and skip."""
    return isinstance(module, Float32Router | NemotronHMamba2Mixer)


def mamba_mixers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, NemotronHMamba2Mixer)]


def missing_mamba_kernels() -> list[str]:
    """The packages without which transformers takes its slow Mamba fallback. A broken build counts as missing."""
    missing = []
    for package in ("mamba_ssm", "causal_conv1d"):
        try:
            importlib.import_module(package)
        except Exception:  # transformers falls back on any exception
            missing.append(package.replace("_", "-"))
    return missing


def checkpoint_tensors(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tensors as they are named and cut on disk: fused experts come apart again."""
    return revert_weight_conversion(model, tensors)


def load_by_layer(model: Any, files: Sequence[Path], device: torch.device, after_layer: Callable[[], None]) -> set[str]:
    """The second half of `from_pretrained`, which reads only its own slice of a sharded weight. Returns the missing."""
    config = LoadStateDictConfig(
        pretrained_model_name_or_path=str(files[0].parent),
        device_map={"": device},
        dtype=torch.float32,
        weight_mapping=get_model_conversion_mapping(model),
    )
    missing = set(model.state_dict())
    with ExitStack() as stack:
        layers: dict[str, dict[str, Any]] = defaultdict(dict)
        for file in (stack.enter_context(safe_open(file, "pt")) for file in files):
            for name in file.keys():  # noqa: SIM118 (not a dict)
                layers[layer_of(name)][name] = file.get_slice(name)
        for slices in layers.values():
            report, _ = convert_and_load_state_dict_in_model(model, slices, config)
            missing &= report.missing_keys
            after_layer()
    report.missing_keys = missing
    for name, tensor in model.state_dict(keep_vars=True).items():
        tensor._is_hf_initialized = name not in missing  # a move loses this mark, and the weight would be drawn anew
    _check_sliceable(model)
    return set(model._finalize_model_loading(model, config, report).missing_keys)


def layer_of(name: str) -> str:
    """A tensor's name up to its first number. Only tensors of one layer are ever fused or split on disk."""
    return re.match(r".*?\.\d+\.|", name)[0]  # type: ignore[index]


def _check_sliceable(model: Any) -> None:
    """5.19 cuts a rank's rows out before it converts a tensor, which silently scrambles one that is then split."""
    sharded = [name for name, parameter in model.named_parameters() if isinstance(parameter, DTensor)]
    for conversion in model._weight_conversions:
        operations = getattr(conversion, "operations", None)
        if operations and not isinstance(operations[0], MergeModulelist):
            affected = [name for name in sharded if any(re.search(p, name) for p in conversion.target_patterns)]
            require(
                not affected,
                f"This model stores {affected[:1]} in a form that cannot be read in slices. Use trainer.strategy ddp.",
            )


def decoder_blocks(decoder: Any) -> list[nn.Module]:
    """Remote code names its blocks, but predates their common base class. FSDP gives each a subclass of its own."""
    names = {GradientCheckpointingLayer.__name__, *(decoder._no_split_modules or ())}
    return [module for module in decoder.modules() if any(base.__name__ in names for base in type(module).__mro__)]


def expert_modules(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, NemotronHExperts)]


def spread_experts(decoder: nn.Module, mesh: Any) -> None:
    """Expert parallelism with all-to-all dispatch. 5.19 has the mechanism, but no plan for Nemotron."""
    experts = "layers.*.mixer.experts"
    plan = {
        experts: "ep_dispatch_experts",
        f"{experts}.up_proj": "grouped_gemm",
        f"{experts}.down_proj": "grouped_gemm",
    }
    for module in expert_modules(decoder):
        module.first_expert = mesh.get_local_rank() * module.num_experts // mesh.size()
    apply_expert_parallelism(decoder, mesh, None, plan)


class MambaState:
    """The part of a `Cache` that the Mamba mixer uses. The real one writes in place, which breaks gradients."""

    def __init__(self, layer: int, conv: Tensor | None = None, recurrent: Tensor | None = None) -> None:
        self._layer, self._conv, self._recurrent = layer, conv, recurrent
        self._resumes = conv is not None
        self.layers = {layer: SimpleNamespace(conv_states=[conv], recurrent_states=[recurrent], record_past=True)}

    def fan_out(self, count: int) -> MambaState:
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


def _without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
