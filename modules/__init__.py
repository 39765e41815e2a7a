"""The Lightning module and its settings. Only the names listed here are public."""

from omni.modules.errors import OmniError
from omni.modules.families.nemotron.tiny import build_tiny_omni
from omni.modules.methods.grpo import GRPO
from omni.modules.methods.sft import SFT
from omni.modules.settings.objective import AdvantageSettings, LossSettings, ShapingSettings
from omni.modules.settings.policy import PolicySettings
from omni.modules.settings.rollout import GuardSettings, RolloutSettings, ServerSettings, VLLMSettings
from omni.modules.settings.training import LoRASettings, OptimizerSettings, ShardingSettings
from omni.modules.sharding.strategy import FSDP2Strategy
from omni.modules.sharding.zero import ZeROStrategy
from omni.modules.types import Score

__all__ = [
    "GRPO",
    "SFT",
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
    "ServerSettings",
    "ShapingSettings",
    "ShardingSettings",
    "VLLMSettings",
    "ZeROStrategy",
    "build_tiny_omni",
]
