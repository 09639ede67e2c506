"""A run's folder: who may write to it, and the notes that outlive its processes."""

import errno
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toolkit.checkpoint.store import Store
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.files import write_atomically

LOCK_PATIENCE = 8.0  # Seconds, for workers whose launcher was killed to save and leave.

_held: set[Path] = set()  # A POSIX lock does not keep out the process that holds it.


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.private = self.path / ".toolkit"
        self.metrics = self.path / "metrics.jsonl"
        self.model = self.path / "model"
        self.store = Store(self.path / "checkpoints")

    def read(self, note: str, default: Any = None) -> Any:
        try:
            return json.loads((self.private / f"{note}.json").read_bytes())
        except FileNotFoundError:
            return default

    def write(self, note: str, value: Any) -> None:
        write_atomically(self.private / f"{note}.json", json.dumps(value))

    def erase(self, note: str) -> None:
        (self.private / f"{note}.json").unlink(missing_ok=True)

    def is_run(self) -> bool:
        return self.private.is_dir() or bool(self.store.manifests())

    def is_live(self) -> bool:
        if self.private.resolve() in _held:
            return True
        try:
            with (self.private / "lock").open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN)
        return False

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Hold the folder against other runs. The lock dies with this process, and its children do not inherit it."""
        taken = [name for name in ("config.yaml", "metrics.jsonl", "checkpoints", "model") if _used(self.path / name)]
        if taken and not self.is_run():
            raise UsageError(
                f"{self.path} already holds {', '.join(taken)}, which no run of this toolkit wrote. "
                "Nothing was changed. Choose another --output_dir."
            )
        try:
            self.private.mkdir(parents=True, exist_ok=True)
            key = self.private.resolve()
            if key in _held:
                raise self._in_use()
            file = (self.private / "lock").open("ab")
        except OSError as error:
            raise UsageError(f"--output_dir {self.path} cannot be written: {error.strerror}. Choose another.") from None
        with file:
            self._lock(file.fileno())
            _held.add(key)
            if self.read("stop") == 0:  # "Stop now" was meant for a launch that is gone.
                self.erase("stop")
            try:
                yield
            finally:
                _held.discard(key)

    def _lock(self, descriptor: int) -> None:
        deadline = time.monotonic() + LOCK_PATIENCE
        while True:
            try:
                return os.lockf(descriptor, os.F_TLOCK, 0)
            except OSError as error:
                if error.errno not in (errno.EACCES, errno.EAGAIN):
                    return log.warning("%s has no file locks, so a second run there would go unnoticed.", self.path)
                if time.monotonic() > deadline:
                    raise self._in_use() from None
                time.sleep(0.1)

    def sign(self) -> None:
        self.write("owner", f"process {os.getpid()} on {socket.gethostname()}")

    def _in_use(self) -> UsageError:
        return UsageError(
            f"{self.path} is in use by a live run ({self.read('owner', 'just starting')}). End it with "
            f"`toolkit stop {self.path}`, or choose another --output_dir. If both are ranks of one job, each believes "
            "it is rank 0: start them with `accelerate launch --config_file`."
        )


def _used(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()
