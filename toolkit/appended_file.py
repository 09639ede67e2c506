"""A log that grows by whole records. What the disk refuses is kept in memory, and written once it can be."""

from collections import deque
from pathlib import Path

from toolkit.side_channels import SideChannel

MOST_KEPT = 64 * 2**20  # Bytes. Beyond that, the oldest records are lost.


class AppendedFile:
    """For one thread at a time. The file is opened for each write, so an error leaves no stale handle behind."""

    def __init__(self, path: Path, name: str, unit: str) -> None:
        """`name` and `unit` are those of its side channel."""
        self.path = path
        self.channel = SideChannel(name, unit, f"The run goes on, and keeps the {unit}s until they can be written.")
        self._kept: deque[bytes] = deque()
        self._kept_bytes = 0
        self._torn_at: int | None = None

    def add(self, record: bytes) -> None:
        self._keep(record)
        self.flush()

    def _keep(self, record: bytes) -> None:
        self._kept.append(record)
        self._kept_bytes += len(record)
        while self._kept_bytes > MOST_KEPT and len(self._kept) > 1:
            self._kept_bytes -= len(self._kept.popleft())
            self.channel.lose(1)

    def flush(self, now: bool = False) -> None:
        """`now` does not wait for the pause after a failure to end."""
        if self._kept:
            self.channel.attempt(self._write, now=now)
        self.channel.waiting = len(self._kept)

    def _write(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("ab", buffering=0) as file:
            if self._torn_at is not None:
                file.truncate(self._torn_at)
            while self._kept:
                self._torn_at, rest = file.seek(0, 2), self._kept[0]
                try:
                    while rest:
                        rest = rest[file.write(rest) :]
                except OSError:
                    file.truncate(self._torn_at)  # Should this fail too, the next try begins with it.
                    raise
                self._kept_bytes -= len(self._kept.popleft())
                self._torn_at = None
