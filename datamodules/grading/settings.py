"""The options of one reward. Each field's docstring is its help text."""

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
