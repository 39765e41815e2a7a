"""Qwen's models with experts. vLLM takes all experts of a layer at once, which makes a refit much shorter."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from omni.modules.families.family import Family
from omni.modules.families.layers import Layers


class QwenLayers(Layers):
    """Those of any Qwen model, with or without experts."""

    engine_stacks = ("gate_up_proj", "down_proj")

    def engine_stack(self, name: str, weight: Tensor) -> Tensor | None:
        """vLLM wants Qwen3-VL's transposed, as its released files have them."""
        stack = super().engine_stack(name, weight)
        return stack.mT.contiguous() if stack is not None and self.config.model_type == "qwen3_vl_moe_text" else stack


class QwenMoe(Family):
    """The text models Qwen2-MoE and Qwen3-MoE."""

    layers_class = QwenLayers

    @classmethod
    def matches(cls, fields: Mapping[str, Any]) -> bool:
        return fields.get("model_type") in ("qwen2_moe", "qwen3_moe")


FAMILIES = (QwenMoe,)
