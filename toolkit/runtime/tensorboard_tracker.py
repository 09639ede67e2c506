"""Accelerate's TensorBoard tracker, on an event file that is a side channel.

TensorBoard's own writer has a thread, which dies of a full disk with a traceback, can leave `flush` waiting for ever,
and tears a record, after which no reader goes on.
"""

import io
import socket
import threading
import time
from pathlib import Path

from accelerate.tracking import TensorBoardTracker
from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import FileWriter, SummaryWriter

from toolkit.appended_file import AppendedFile

_MOST_UNFLUSHED = 2**20  # Bytes.


class _EventFile:
    """The events between two flushes are one record."""

    def __init__(self, folder: Path) -> None:
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)  # Readers take the files in the order of their names.
        path = folder / f"events.out.tfevents.{seconds:010d}.{nanoseconds:09d}.{socket.gethostname()}"
        self._file = AppendedFile(path, "Writing to TensorBoard", "record")
        self._unflushed, self._lock = io.BytesIO(), threading.RLock()

    def get_logdir(self) -> str:
        return str(self._file.path.parent)

    def add_event(self, event: Event) -> None:
        with self._lock:
            RecordWriter(self._unflushed).write(event.SerializeToString())
            if self._unflushed.tell() > _MOST_UNFLUSHED:
                self.flush()

    def flush(self) -> None:
        with self._lock:
            record, self._unflushed = self._unflushed.getvalue(), io.BytesIO()
            if record:
                self._file.add(record)

    def close(self) -> None:
        with self._lock:
            self.flush()
            self._file.flush(now=True)


class _FileWriter(FileWriter):
    def __init__(self, folder: Path) -> None:
        self.event_writer = _EventFile(folder)


class _SummaryWriter(SummaryWriter):
    def __init__(self, folder: Path) -> None:
        self.events = _FileWriter(folder)
        self.events.add_event(Event(file_version="brain.Event:2"))
        super().__init__(str(folder))

    def _get_file_writer(self) -> FileWriter:
        if self.all_writers is None:
            self.file_writer, self.all_writers = self.events, {self.log_dir: self.events}  # type: ignore[assignment]
        return self.events


class TensorBoard(TensorBoardTracker):
    def __init__(self, folder: Path) -> None:
        super().__init__("tensorboard", folder)
        self.logging_dir = str(folder / "tensorboard")
        self.writer = _SummaryWriter(folder / "tensorboard")

    def start(self) -> None:
        """It has started."""

    def rewind(self, step: int) -> None:
        """Readers drop what was logged after `step`."""
        self.writer.events.add_event(Event(session_log=SessionLog(status=SessionLog.START)), step=step + 1)
