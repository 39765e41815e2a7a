"""The Lightning module and its settings. Only the names listed here are public."""

from omni.modules.errors import OmniError
from omni.modules.grpo import GRPO
from omni.modules.policy.tiny import build_tiny_omni
from omni.modules.settings.objective import AdvantageSettings, LossSettings, ShapingSettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import GuardSettings, RolloutSettings, VLLMSettings
from omni.modules.settings.training import LoRASettings, OptimizerSettings, ShardingSettings
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.types import Score

__all__ = [
    "GRPO",
    "AdvantageSettings",
    "FSDP2Strategy",
    "GuardSettings",
    "LoRASettings",
    "LossSettings",
    "OmniError",
    "OptimizerSettings",
    "PolicySettings",
    "RolloutSettings",
    "Score",
    "ShapingSettings",
    "ShardingSettings",
    "VLLMSettings",
    "build_tiny_omni",
]
