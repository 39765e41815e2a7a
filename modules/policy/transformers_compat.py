"""Everything that works around transformers 5.19 or leans on its internals."""

from __future__ import annotations

import importlib
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import NemotronH_Omni_Reasoning_V3_Config
from transformers.core_model_loading import revert_weight_conversion
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHMamba2Mixer, NemotronHTopkRouter

NATIVE_OMNI_LABEL = "nemotron_h_omni"
RELEASED_OMNI_LABEL = "NemotronH_Nano_Omni_Reasoning_V3"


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


class Float32Router(NemotronHTopkRouter):
    """Autocast would undo the router's own casts, and rounding changes which experts are chosen."""

    def forward(self, hidden_states: Tensor) -> Any:
        with torch.autocast(hidden_states.device.type, enabled=False):
            return super().forward(hidden_states)


def missing_mamba_kernels() -> list[str]:
    """The packages without which transformers takes its slow Mamba fallback. A broken build counts as missing."""
    missing = []
    for package in ("mamba_ssm", "causal_conv1d"):
        try:
            importlib.import_module(package)
        except Exception:  # transformers falls back on any exception
            missing.append(package.replace("_", "-"))
    return missing


def checkpoint_tensors(model: nn.Module, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A tensor under the names it has on disk: fused experts come apart again."""
    yield from revert_weight_conversion(model, {name: tensor}).items()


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
        if self._conv is not None:
            inputs = torch.cat([self._conv, inputs], dim=-1)
        self._conv = inputs[..., -conv_kernel_size:]
        return inputs

    def update_recurrent_state(self, state: Tensor, layer_idx: int) -> None:
        self._recurrent = state


def _without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
