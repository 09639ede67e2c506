"""What reaches a run from outside: signals, the clock, and `toolkit stop` and `toolkit save`."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import NamedTuple

from toolkit.distributed.launcher import launcher
from toolkit.distributed.world import World
from toolkit.errors import TrainingError
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.lock import sign

_POLL = 0.25  # Seconds between looks at the run's folder, which may be on a slow network.
_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
REQUEUE = "`toolkit stop`, for a requeue"
_launched: ContextVar[float] = ContextVar("launched")


@contextmanager
def time_counts_from_here() -> Iterator[None]:
    """Let the time limit of a Trainer made in this block include what came before it, such as tokenizing."""
    token = _launched.set(time.monotonic())
    try:
        yield
    finally:
        _launched.reset(token)


class Requests(NamedTuple):
    """The same on every rank."""

    stop: str | None
    """What asks the run to stop, if anything."""
    save: bool
    is_writing: bool
    """Whether any rank is still writing a checkpoint."""


class Control:
    """Each rank hears its own requests, and `agree` makes them everyone's at the end of each step."""

    def __init__(self, world: World, folder: RunFolder | None) -> None:
        self.world, self.folder = world, folder if world.is_main else None
        self.stop_called = False
        self._began = _launched.get(time.monotonic())
        self._signalled = self._stopped_by_signal = False
        self._polled = self._interrupted = 0.0
        self._stop_at: int | None = None
        self._is_requeued = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._polled = self._interrupted = 0.0
        self._stop_at, self._stopped_by_signal, self._is_requeued = None, False, False
        self._launcher = launcher()
        if self.folder:
            sign(self.folder)
        before = {number: signal.signal(number, self._on_signal) for number in _SIGNALS if _in_main_thread()}
        try:
            yield
        finally:
            # The launcher may repeat its signal, which must not kill a worker that is leaving anyway.
            is_leaving = self._launcher and self._stopped_by_signal
            for number, handler in before.items():
                if _in_main_thread() and signal.getsignal(number) == self._on_signal:
                    signal.signal(number, signal.SIG_IGN if is_leaving else handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        # One Ctrl-C arrives as SIGINT and SIGTERM at once, so only a later SIGINT means "abort".
        if number == signal.SIGINT:
            if self._interrupted and time.monotonic() - self._interrupted > 1:
                raise KeyboardInterrupt
            self._interrupted = self._interrupted or time.monotonic()
        self._signalled = True

    def agree(self, step: int, *, out_of_steps: bool, minutes: float | None, save: bool, is_writing: bool) -> Requests:
        """`minutes` is the launch's time limit."""
        now = time.monotonic()
        if self.folder and now - self._polled > _POLL:
            if self.folder.heartbeat.is_displaced:
                raise TrainingError(f"This launch stopped responding, so another has taken over {self.folder.path}.")
            self._polled, self._stop_at = now, self.folder.read("stop")
            self._is_requeued = self.folder.has("requeue")
            if self.folder.read("save"):
                self.folder.erase("save")
                save = True
        stops = {
            "a signal": self._signalled,
            "--stop_after": out_of_steps,
            "--time_limit": minutes is not None and now - self._began >= minutes * 60,
            "`toolkit stop`": self._stop_at is not None and step >= self._stop_at,
            "the launcher's end": self._launcher is not None and os.getppid() != self._launcher.pid,
            "trainer.stop()": self.stop_called,
            REQUEUE: self._is_requeued,  # Last, since a stop for any other reason waits for its upload.
        }
        save, is_writing, *anywhere = self.world.any([save, is_writing, *stops.values()])
        reasons = [reason for reason, is_raised in zip(stops, anywhere, strict=True) if is_raised]
        return Requests(reasons[0] if reasons else None, save, is_writing)

    def obeyed(self, step: int) -> None:
        """The run has stopped or finished: the next call to `fit` is a new launch."""
        if self.folder and self.folder.read("stop", step + 1) <= step:
            self.folder.erase("stop")
        if self.folder:
            self.folder.erase("requeue")
        self._stopped_by_signal = self._signalled
        self._signalled = self.stop_called = False
        self._began = time.monotonic()


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
