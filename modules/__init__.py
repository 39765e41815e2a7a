"""The Lightning module and its settings. Only the names listed here are public."""

from omni.modules.errors import OmniError
from omni.modules.grpo import GRPO
from omni.modules.policy.tiny import build_tiny_omni
from omni.modules.settings import (
    AdvantageSettings,
    GuardSettings,
    LossSettings,
    OptimizerSettings,
    PolicySettings,
    RolloutSettings,
    ShardingSettings,
    VLLMSettings,
)
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.types import Score

__all__ = [
    "GRPO",
    "AdvantageSettings",
    "FSDP2Strategy",
    "GuardSettings",
    "LossSettings",
    "OmniError",
    "OptimizerSettings",
    "PolicySettings",
    "RolloutSettings",
    "Score",
    "ShardingSettings",
    "VLLMSettings",
    "build_tiny_omni",
]
