"""The Lightning data module and its settings. Only the names listed here, and `rewards`, are public."""

from omni.datamodules.datamodule import PromptDataModule
from omni.datamodules.grading.settings import RewardSettings
from omni.datamodules.settings import DatasetSettings

__all__ = ["DatasetSettings", "PromptDataModule", "RewardSettings"]
