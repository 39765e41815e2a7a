"""The option groups under `data:`. Each field's docstring is its help text."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RewardSettings:
    """One part of a weighted reward."""

    name: str
    """A function of `omni.datamodules.rewards`, or the import path of your own."""
    weight: float = 1.0
    """Its share; the weights are divided by their sum."""
    # `str` first: as `Any` alone, the parser would read the pattern "[A-D]" a second time, as a list.
    options: dict[str, str | Any] = field(default_factory=dict)
    """Keyword arguments for the function."""


@dataclass(frozen=True)
class DatasetSettings:
    """A data set with settings of its own."""

    path: str
    """A file, a folder, a hub name, `builtin:counting` or `builtin:colors`."""
    split: str | None = None
    """Which files of a folder to read. Unset: `train` for training, `validation` for validation, or the only one."""
    prompt_template: str | None = None
    """Replaces `data.prompt_template`."""
    rewards: list[RewardSettings] | None = None
    """Replaces `data.rewards`."""
