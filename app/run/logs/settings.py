"""The options under `log`. Each field's docstring is its help text."""

from dataclasses import dataclass

from omni.modules.errors import require


@dataclass(frozen=True, kw_only=True)
class LogSettings:
    """How many rollouts the run folder keeps, and the terminal shows."""

    train_groups: int = 4
    """Prompts of each training step that are saved with all their rollouts."""
    val_groups: int = 32
    """Prompts of each validation set that are saved with their rollout."""
    preview_mib: float = 256
    """Room for small copies of those prompts' media, which `omni report` shows. 0 stores none."""
    completions: int = 0
    """Show this many of each step's responses in the terminal, with their prompt and reward."""

    def __post_init__(self) -> None:
        require(min(self.train_groups, self.val_groups) >= 0, "log.train_groups and log.val_groups must be 0 or more.")
        require(self.preview_mib >= 0, "log.preview_mib must be 0 or more.")
        require(self.completions >= 0, "log.completions must be 0 or more.")
