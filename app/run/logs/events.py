"""TensorBoard's event file, written in the way of Omni's other files.

TensorBoard's own writer is a thread. On a full disk it prints a traceback, and leaves half a record.
"""

import io
import os
import socket
import time
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import FileWriter, SummaryWriter

from omni.modules.common.files import append


class EventWriter(SummaryWriter):
    """A `SummaryWriter` that writes on `flush`, in the caller's thread."""

    file_writer: Any
    all_writers: Any

    def _get_file_writer(self) -> FileWriter:
        if self.file_writer is None:
            self.file_writer = _EventFile(self.log_dir)
            self.all_writers = {self.log_dir: self.file_writer}
        return self.file_writer


class _EventFile(FileWriter):
    def __init__(self, folder: str) -> None:
        self._path = Path(folder, f"events.out.tfevents.{time.time():.6f}.{socket.gethostname()}.{os.getpid()}")
        self._unwritten = io.BytesIO()
        self.add_event(Event(file_version="brain.Event:2"))

    def get_logdir(self) -> str:
        return str(self._path.parent)

    def add_event(self, event: Event, step: int | None = None, walltime: float | None = None) -> None:
        event.wall_time = time.time() if walltime is None else walltime
        if step is not None:
            event.step = int(step)
        RecordWriter(self._unwritten).write(event.SerializeToString())

    def flush(self) -> None:
        records = self._unwritten.getvalue()
        self._unwritten = io.BytesIO()
        if records:
            append(self._path, records)

    def close(self) -> None:
        self.flush()
