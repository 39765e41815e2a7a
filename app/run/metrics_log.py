"""The Lightning logger behind `metrics.jsonl`."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from omni.app.run.folder import RunFolder


class MetricsLog(Logger):
    """Appends all that is logged to the run folder's metrics."""

    name = ""
    version = ""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._folder.append_metrics(step, metrics)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log nothing, because `config.yaml` has them all."""
