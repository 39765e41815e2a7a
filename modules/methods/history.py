"""What a model has been trained on and how it did, which checkpoints keep for the model card of an export."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

HISTORY = "history"  # a checkpoint's key. Those of the first release lack it.
HEADLINE_METRICS = ("reward", "accuracy", "loss")


@dataclass
class History:
    """It follows the weights: through a restart, and through a second `fit` of the same module."""

    method: str = ""
    steps: int = 0
    precision: str | None = None  # as Lightning names it
    datasets: list[str] = field(default_factory=list)  # by their names, which are no paths
    hub_datasets: list[str] = field(default_factory=list)
    rewards: list[str] = field(default_factory=list)
    # Each has `step`, `metrics`, and where they are known the number of `prompts` and the names of its `data`.
    validations: list[dict[str, Any]] = field(default_factory=list)

    @classmethod
    def of_checkpoint(cls, checkpoint: Mapping[str, Any]) -> "History":
        stored = checkpoint.get(HISTORY) or {"steps": checkpoint["global_step"]}
        return cls(**{name: value for name, value in stored.items() if name in cls.__dataclass_fields__})

    def add_training_data(self, data: Any, uses_rewards: bool) -> None:
        """Note the data sets of a `PromptDataModule` that has opened them, and their rewards."""
        datasets = data.datasets("train")
        commits = data.state_dict().get("hub_commits", {})
        paths = [dataset.path for dataset in datasets.values() if isinstance(dataset.path, str)]
        on_hub = [name for name in commits if any(name in path for path in paths)]
        rewards = [Path(part.name).name for dataset in datasets.values() for part in dataset.rewards or ()]
        self.datasets = list(dict.fromkeys([*self.datasets, *datasets]))
        self.hub_datasets = list(dict.fromkeys([*self.hub_datasets, *on_hub]))
        self.rewards = list(dict.fromkeys([*self.rewards, *(rewards if uses_rewards else ())]))

    def add_validation(self, step: int, metrics: Mapping[str, float | None], **details: Any) -> None:
        """Note the headline figures of a validation, in place of an earlier one at that step."""
        values = {name: metrics.get(name) for name in HEADLINE_METRICS}
        finite = {name: float(value) for name, value in values.items() if value is not None and math.isfinite(value)}
        others = [validation for validation in self.validations if validation["step"] != step]
        self.validations = sorted([*others, {"step": step, "metrics": finite, **details}], key=lambda one: one["step"])

    def validation_at(self, step: int) -> dict[str, Any] | None:
        return next((validation for validation in self.validations if validation["step"] == step), None)
