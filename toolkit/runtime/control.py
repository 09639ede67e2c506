"""What reaches a run from outside: signals, the clock, and `toolkit stop` and `toolkit save`."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from toolkit.distributed.launcher import launcher
from toolkit.runtime.folder import RunFolder

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig

STOPS = (
    "a signal",
    "--stop_after",
    "--time_limit",
    "`toolkit stop`",
    "the launcher's end",
    "trainer.stop()",
)
_POLL = 0.25  # Seconds between looks at the run's folder, which may be on a slow network.
_launched: ContextVar[float] = ContextVar("launched")


@contextmanager
def time_counts_from_here() -> Iterator[None]:
    """Let the time limit of a Trainer made in this block include what came before it, such as tokenizing."""
    token = _launched.set(time.monotonic())
    try:
        yield
    finally:
        _launched.reset(token)


class Control:
    """Each rank raises its own flags. The step's one sum over ranks makes them everyone's."""

    def __init__(self, config: "TrainConfig", folder: RunFolder | None, is_main: bool) -> None:
        self.config, self.folder = config, folder if is_main else None
        self.raised: set[str] = set()
        self._saved = time.monotonic()
        self._began = _launched.get(self._saved)

    @contextmanager
    def listening(self) -> Iterator[None]:
        self._saved, self._polled, self._interrupted = time.monotonic(), 0.0, 0.0
        self._stop_at: int | None = None
        self._launcher, self._signalled = launcher(), False
        if self.folder:
            self.folder.sign()
        numbers = [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1]
        in_main_thread = threading.current_thread() is threading.main_thread()
        before = {number: signal.signal(number, self._on_signal) for number in numbers if in_main_thread}
        try:
            yield
        finally:
            for number, handler in before.items():
                if (
                    signal.getsignal(number) == self._on_signal
                    and threading.current_thread() is threading.main_thread()
                ):
                    # The launcher may repeat its signal, which must not kill a worker that is leaving anyway.
                    leaving = self._launcher and self._signalled
                    signal.signal(number, signal.SIG_IGN if leaving else handler or signal.SIG_DFL)

    def _on_signal(self, number: int, frame: Any) -> None:
        # One Ctrl-C arrives as SIGINT and SIGTERM at once, so only a later SIGINT means "abort".
        if number == signal.SIGINT:
            if self._interrupted and time.monotonic() - self._interrupted > 1:
                raise KeyboardInterrupt
            self._interrupted = self._interrupted or time.monotonic()
        self.raised.add("a signal")

    def flags(self, step: int, steps_in_launch: int) -> list[float]:
        """One number for each reason to stop, and last whether to save."""
        config, now = self.config, time.monotonic()
        save = 0 < config.checkpoint.minutes * 60 <= now - self._saved
        if self.folder and now - self._polled > _POLL:
            self._polled, self._stop_at = now, self.folder.read("stop")
            if self.folder.read("save"):
                self.folder.erase("save")
                save = True
        due = {
            "--stop_after": config.stop_after and steps_in_launch >= config.stop_after,
            "--time_limit": config.time_limit is not None and now - self._began >= config.time_limit * 60,
            "`toolkit stop`": self._stop_at is not None and step >= self._stop_at,
            "the launcher's end": self._launcher and os.getppid() != self._launcher.pid,
        }
        return [float(reason in self.raised or bool(due.get(reason))) for reason in STOPS] + [float(save)]

    def saved(self) -> None:
        self._saved = time.monotonic()

    def obeyed(self, step: int) -> None:
        """The run has stopped or finished: the next call to `fit` is a new launch."""
        if self.folder and self.folder.read("stop", step + 1) <= step:
            self.folder.erase("stop")
        self._signalled = "a signal" in self.raised
        self.raised.clear()
        self._began = time.monotonic()
