"""Alibaba's Qwen models: Qwen-VL, Qwen3.5, Qwen-Omni, and the text models with experts."""

from omni.modules.families.qwen import moe, omni, qwen3_5, vl

FAMILIES = (*omni.FAMILIES, *qwen3_5.FAMILIES, *vl.FAMILIES, *moe.FAMILIES)
