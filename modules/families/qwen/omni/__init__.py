"""Qwen2.5-Omni and Qwen3-Omni. Their thinker, which sees, hears and writes, is trained. Their talker is left alone."""

from omni.modules.families.qwen.omni.family import Qwen3Omni, Qwen25Omni

FAMILIES = (Qwen25Omni, Qwen3Omni)
