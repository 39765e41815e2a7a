"""The Lightning data module and its settings. Only the names listed here, and `rewards`, are public."""

from omni.datamodules.datamodule import PromptDataModule
from omni.datamodules.settings import DatasetSettings, RewardSettings

__all__ = ["DatasetSettings", "PromptDataModule", "RewardSettings"]
