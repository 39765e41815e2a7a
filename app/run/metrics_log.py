"""`metrics.jsonl`: one object per line, with `format_version`, `step` and the metrics."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.utilities import rank_zero_only

from omni.app.run import formats
from omni.app.run.records import check_version


class MetricsLog(Logger):
    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path = folder / "metrics.jsonl"

    @property
    def name(self) -> str:
        return ""

    @property
    def version(self) -> str:
        return ""

    @property
    def save_dir(self) -> str:
        return str(self.path.parent)

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        values = {name: value if math.isfinite(value) else None for name, value in metrics.items()}  # JSON has no NaN
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"format_version": formats.METRICS.version, "step": step, **values}) + "\n")

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """They are in `config.yaml`."""

    def read(self) -> list[dict[str, Any]]:
        return [record for line in self._lines() if (record := _parse(line))]

    def rewind(self, step: int | None) -> None:
        """Move aside what was logged after `step`, or everything for None: the run is about to repeat it."""
        kept: list[str] = []
        moved: list[str] = []
        for line in self._lines():
            record = _parse(line)
            check_version(record or {}, formats.METRICS, self.path)
            (kept if record and step is not None and (record["step"] or 0) <= step else moved).append(line + "\n")
        if moved:
            with self.path.with_name("metrics.superseded.jsonl").open("a", encoding="utf-8") as file:
                file.writelines(moved)
            partial = self.path.with_suffix(".partial")
            partial.write_text("".join(kept), encoding="utf-8")
            partial.replace(self.path)

    def _lines(self) -> list[str]:
        return self.path.read_text(encoding="utf-8").splitlines() if self.path.exists() else []


def _parse(line: str) -> dict[str, Any] | None:
    try:
        return json.loads(line)
    except json.JSONDecodeError:  # the last line of a run that was killed
        return None
