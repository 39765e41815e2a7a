"""The option groups under `data:`. Each field's docstring is its help text."""

from dataclasses import dataclass, field, fields

from omni.datamodules.grading.settings import RewardSettings
from omni.modules.errors import require


@dataclass(frozen=True)
class DatasetSettings:
    """A data set with settings of its own."""

    path: str
    """A file, a folder, a hub name, or a `builtin:` data set."""
    split: str | None = None
    """Which files of a folder to read. Unset: `train` for training, `validation` for validation, or the only one."""
    prompt_template: str | None = None
    """Replaces `data.prompt_template`."""
    rewards: list[RewardSettings] | None = None
    """Replaces `data.rewards`."""
    subset: str | None = None
    """A configuration in the data set's card, or else a sub-folder. Unset: the card's default."""
    weight: float | None = None
    """Its share of the training prompts, relative to the other weights. If none has a weight, sizes decide."""
    processor: str | None = None
    """A function from row to row, as `module.name` or `file.py:name`. It returns None to leave a row out."""
    columns: dict[str, str | list[str] | None] = field(default_factory=dict)
    """The data set's names for Omni's columns, such as `question: problem` or `answer: label.text`. Adds to
    `data.columns`."""
    system_prompt: str | None = None
    """Replaces `data.system_prompt`."""

    def __post_init__(self) -> None:
        # What the parser cannot read as a mapping on the command line, it passes on as a text.
        require(
            not self.path.startswith("{"),
            f"{self.path} has a wrong key or value. Write {{NAME: {{path: ...}}}}, with the keys "
            f"{', '.join(option.name for option in fields(self))}, and quote a name that looks like a number.",
        )
