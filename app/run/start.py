"""What one start of `omni fit` may write into its folder, and when. A start that trains nothing changes nothing."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from omni.app.run.folder import RunFolder
from omni.app.run.records import remove
from omni.app.run.stops.failures import before_forced_exit

log = logging.getLogger(__name__)

# All that precedes the first step.
_LOGS = ("config.yaml", "origin.jsonl", "metrics.jsonl", "tensorboard", "rollouts", "previews")


class Start:
    """Everything that is logged into the run folder goes through `write`.

    If the folder holds a run, writes wait until this start has finished a step, so not even a kill harms that run.
    A new run is written at once, for `omni report` to read, and is removed if it fails before its first step.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        self._waiting: list[Callable[[], object]] = []
        self._is_new = False
        self._has_trained = False
        self._logger_folders: list[Path] = []
        self._created: list[Path] = []  # folders that did not exist before, and go again if they are empty

    @classmethod
    def under_way(cls, folder: RunFolder) -> "Start":
        """A start that holds nothing back."""
        start = cls(folder)
        start.note_step()
        return start

    @property
    def may_write(self) -> bool:
        return self._is_new or self._has_trained

    def write(self, action: Callable[[], object]) -> None:
        """Change the folder: now, or after the first step, in the order of these calls."""
        if self.may_write:
            action()
        else:
            self._waiting.append(action)

    def note_step(self) -> None:
        """A step is finished, so the run in the folder is now this start's."""
        self._has_trained = True
        while self._waiting:
            self._waiting.pop(0)()

    def note_logger_folders(self, folders: Iterable[Path]) -> None:
        """The user's loggers are about to write these. If the start fails, those that are new are removed."""
        run_folder = self.folder.path.resolve()
        for folder in map(Path.resolve, folders):
            if not folder.exists() and not run_folder.is_relative_to(folder):
                self._logger_folders.append(folder)
                self._created += _missing(folder)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Hold the folder while the block trains. Only the first rank enters this."""
        path = self.folder.path
        self._created += _missing(path.absolute())
        had_lock = self.folder.lock_file.exists()

        def clean_up(has_failed: bool = True) -> None:
            if self._has_trained or (self._is_new and self._holds_steps()):
                return
            if self._is_new and not has_failed and self.folder.metrics_file.exists():  # 0 steps, for the validation
                return
            with suppress(OSError):
                if self._is_new:
                    for name in _LOGS:
                        remove(path / name)
                if not had_lock:
                    self.folder.lock_file.unlink(missing_ok=True)
                for folder in self._logger_folders:
                    remove(folder)
            for folder in sorted(self._created, reverse=True):
                with suppress(OSError):  # it holds something of the user's by now, or another run
                    folder.rmdir()
            if has_failed:
                outcome = "No run is left in %s." if self._is_new else "The run in %s is as it was."
                log.info(f"No step was finished. {outcome}", self.folder)

        with self.folder.locked(), before_forced_exit(clean_up):
            self._is_new = not any((path / name).exists() for name in (*_LOGS, "checkpoints"))
            try:
                yield
            except BaseException:
                clean_up()
                raise
            clean_up(has_failed=False)

    def _holds_steps(self) -> bool:
        """Whether the folder shows a finished step. A strategy that spawns its ranks tells this process nothing."""
        return any("time/step" in record for record in self.folder.read_metrics()[0])


def _missing(folder: Path) -> list[Path]:
    """Those that creating this folder will create."""
    return [path for path in (folder, *folder.parents) if not path.exists()]
