"""The options of one reward. Each field's docstring is its help text."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class RewardSettings:
    """One part of a weighted reward."""

    name: str
    """A built-in reward, `reward_model`, `gym`, or your own function or class: `file.py:name` or `module.name`."""
    weight: float = 1.0
    """Its share; the weights are divided by their sum."""
    # `str` first: as `Any` alone, the parser would read the pattern "[A-D]" a second time, as a list.
    options: dict[str, str | Any] = field(default_factory=dict)
    """Keyword arguments for the function or class."""
    timeout: float | None = None
    """Seconds to grade one response. Unset: 10 for mathematics, 60 for your own rewards and `gym`."""
    workers: int | None = None
    """Responses that each rank grades at once. 0 calls a function in the trainer's process, without a time limit.
    Unset: up to 4 processes for mathematics and your own rewards, 32 calls in one process if yours is `async`,
    16 requests for `gym`, 0 for the rest."""
