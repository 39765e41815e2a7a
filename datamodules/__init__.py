"""The Lightning data module and its settings. Only the names listed here, and `rewards`, are public."""

import importlib
from typing import TYPE_CHECKING, Any

import omni.modules.common.moves  # noqa: F401 (keeps the released module paths importable)

if TYPE_CHECKING:
    from omni.datamodules.datamodule import PromptDataModule
    from omni.datamodules.grading.settings import RewardSettings
    from omni.datamodules.settings import DatasetSettings
    from omni.datamodules.tools.provider import ToolError
    from omni.datamodules.tools.settings import ToolLimits, ToolSettings

__all__ = ["DatasetSettings", "PromptDataModule", "RewardSettings", "ToolError", "ToolLimits", "ToolSettings"]

_HOMES = {
    "DatasetSettings": "settings",
    "PromptDataModule": "datamodule",
    "RewardSettings": "grading.settings",
    "ToolError": "tools.provider",
    "ToolLimits": "tools.settings",
    "ToolSettings": "tools.settings",
}


def __getattr__(name: str) -> Any:
    """Imports on demand, because grading workers pass through this package and must start without torch."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
