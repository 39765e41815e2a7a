"""The option groups under `data:`. Each field's docstring is its help text."""

from dataclasses import dataclass

from omni.datamodules.grading.settings import RewardSettings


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
