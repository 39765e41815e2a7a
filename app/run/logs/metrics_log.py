"""The Lightning loggers behind `metrics.jsonl` and `tensorboard/`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.loggers.logger import rank_zero_experiment
from lightning.pytorch.utilities import rank_zero_only

from omni.app.run.folder import RunFolder
from omni.app.run.logs.events import EventWriter
from omni.app.run.start import Start


class MetricsLog(Logger):
    """Appends all that is logged to the run folder's metrics. Without a `start`, it does so at once."""

    name = ""
    version = ""

    def __init__(self, folder: RunFolder, start: Start | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._start = start or Start.under_way(folder)

    @property
    def save_dir(self) -> str:
        return str(self._folder)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self._start.write(partial(self._folder.append_metrics, step, dict(metrics)))
        if "time/step" in metrics:
            self._start.note_step()

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """Log nothing, because `config.yaml` has them all."""


class TensorBoardLog(TensorBoardLogger):
    """Lightning's TensorBoard logger, which creates no file until the start may write."""

    def __init__(self, start: Start) -> None:
        super().__init__(start.folder.path, name="tensorboard", version="", default_hp_metric=False)
        self._start = start

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._start.may_write:
            self._experiment = self._experiment or EventWriter(self.log_dir)
            return self._experiment
        return _WaitingWriter(self, self._start)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        super().log_metrics(metrics, step)
        self.experiment.flush()

    def save(self) -> None:
        """Write no `hparams.yaml`, because `config.yaml` has them all."""


class _WaitingWriter:
    """Stands in for a `SummaryWriter`, and passes each call on to the real one once the start may write."""

    def __init__(self, logger: TensorBoardLog, start: Start) -> None:
        self._logger = logger
        self._start = start

    def __getattr__(self, name: str) -> Callable[..., None]:
        def call(*args: Any, **kwargs: Any) -> None:
            self._start.write(lambda: getattr(self._logger.experiment, name)(*args, **kwargs))

        return call
