"""Qwen3.5, dense and with experts, and Qwen3-Next. Three of four layers are gated delta nets, and one is attention."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from omni.modules.errors import require
from omni.modules.families.family import Family
from omni.modules.families.qwen.moe import QwenLayers
from omni.modules.families.qwen.qwen3_5.delta_net import DeltaNet
from omni.modules.families.qwen.vl import QwenVL


class DeltaNetLayers(QwenLayers):
    """Each layer has a gated delta net or attention, and then a dense MLP or experts."""

    recurrent_class = DeltaNet
    optional_adapters = ("out_proj",)  # stored runs of the first release have none there

    def __init__(self, config: Any) -> None:
        require(
            config.hidden_act in ("silu", "swish"),
            f"This model of type {config.model_type} has the hidden_act {config.hidden_act}, but the kernels of its "
            "gated delta net know only silu. Choose another model.",
        )
        super().__init__(config)

    @property
    def has_recurrent(self) -> bool:
        return "linear_attention" in self.config.layer_types

    def random_recurrent(self, device: torch.device) -> DeltaNet:
        from omni.modules.families.qwen.qwen3_5.mixers import random_mixer

        return random_mixer(self.config, device)

    @property
    def replacements(self) -> Mapping[type[nn.Module], type[nn.Module]]:  # type: ignore[override]
        from omni.modules.families.qwen.qwen3_5.mixers import REPLACEMENTS

        return REPLACEMENTS

    def can_branch(self, decoder: Any) -> bool:
        return True

    def attention_layers(self, decoder: nn.Module) -> int:
        return self.config.layer_types.count("full_attention")

    def bypasses_adapter(self, parent: nn.Module, name: str) -> bool:
        return name == "conv1d"  # `DeltaNet` calls every projection


class Qwen35(QwenVL):
    """The released models, all of which take images and video."""

    layers_class = DeltaNetLayers
    tested_model_types = ("qwen3_5", "qwen3_5_moe")


class Qwen35Text(Family):
    """Qwen3.5's language model saved without its tower, and Qwen3-Next."""

    layers_class = DeltaNetLayers
    tested_model_types = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") in cls.tested_model_types


FAMILIES = (Qwen35, Qwen35Text)
