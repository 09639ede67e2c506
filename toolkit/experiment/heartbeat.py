"""Whether a run is live, where a lock cannot say: some cluster file systems have none, or none that other hosts see.

The process that holds a run's folder names itself in a file there, and keeps touching it.
"""

import json
import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from toolkit.files import machine

BEAT_SECONDS = 1.0
SILENCE_SECONDS = 15.0  # A holder on another host has died if it is watched for so long without a beat.
_CLOCKS_DIFFER = 600.0  # Seconds, at most. An older beat needs no watching.


@dataclass(frozen=True)
class Holder:
    host: str
    pid: int
    started: float
    path: str
    """A copy of the folder has a copy of the file."""
    claim: str


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_displaced = False
        """Whether another process has taken this one for dead, and the folder for itself."""

    def is_alive(self, lock_is_free: bool) -> bool:
        """`lock_is_free` says that locks work on this host, and that no process here has the folder's."""
        holder = self._holder()
        if holder and holder.host == machine():
            if lock_is_free or not _is_running(holder.pid):
                return False
            with suppress(psutil.Error):
                started = psutil.Process(holder.pid).create_time()
                if abs(started - holder.started) < 1 and holder.path == str(self.path.resolve()):
                    return True
        return self._beats()

    def _beats(self) -> bool:
        first, deadline = self._last_beat(), time.monotonic() + SILENCE_SECONDS
        if first is None or time.time() - first > _CLOCKS_DIFFER:
            return False
        while (last := self._last_beat()) == first and time.monotonic() < deadline:
            time.sleep(BEAT_SECONDS / 10)
        return last not in (first, None)

    def _last_beat(self) -> float | None:
        with suppress(OSError), self.path.open("rb") as file:  # NFS asks its server at an open, and not at a stat.
            return os.fstat(file.fileno()).st_mtime
        return None

    def _holder(self) -> Holder | None:
        with suppress(OSError, ValueError, TypeError):  # Absent, or not yet written.
            return Holder(**json.loads(self.path.read_bytes()))
        return None

    def take(self, lock_is_free: bool) -> Holder | None:
        """Name this process as the holder, unless a live one is named."""
        before = self._holder()
        if self._last_beat() is not None:
            if self.is_alive(lock_is_free) or self._holder() != before:
                return None
            self.path.unlink(missing_ok=True)
        started = psutil.Process().create_time()
        holder = Holder(machine(), os.getpid(), started, str(self.path.resolve()), uuid.uuid4().hex)
        try:
            with self.path.open("x", encoding="utf-8") as file:  # Of two launches at once, one fails here.
                json.dump(asdict(holder), file)
        except FileExistsError:
            return None
        except OSError:  # A full disk is reported by the first save.
            self.path.unlink(missing_ok=True)
        return holder

    @contextmanager
    def beating(self, holder: Holder) -> Iterator[None]:
        self.is_displaced, leaving = False, threading.Event()
        thread = threading.Thread(target=self._beat, args=(holder, leaving), daemon=True, name="heartbeat")
        thread.start()
        try:
            yield
        finally:
            leaving.set()
            if self._holder() == holder and os.getpid() == holder.pid:
                with suppress(OSError):
                    self.path.unlink()

    def _beat(self, holder: Holder, leaving: threading.Event) -> None:
        while not leaving.wait(BEAT_SECONDS):
            if self._holder() not in (holder, None):
                self.is_displaced = True
                return
            with suppress(OSError):
                os.utime(self.path)


def _is_running(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return psutil.pid_exists(pid)
