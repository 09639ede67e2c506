"""Show other processes that slow work goes on, so that they need not wait for one that has died."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

INTERVAL = 2.0
SILENCE = 45.0
"""Seconds without a beat after which others stop waiting, and do the work themselves."""


@contextmanager
def beating(beat: Callable[[], object]) -> Iterator[None]:
    """Call `beat` from a thread for as long as the block runs."""
    done = threading.Event()

    def run() -> None:
        while not done.wait(INTERVAL):
            with suppress(OSError, RuntimeError):  # Of a file system or a store. The next beat may succeed.
                beat()

    thread = threading.Thread(target=run, daemon=True, name="heartbeat")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


class Listener:
    """It uses only its own clock, since another host's may differ."""

    def __init__(self) -> None:
        self._began = self._heard = time.monotonic()
        self._last: object = None

    @property
    def waited(self) -> float:
        return time.monotonic() - self._began

    def is_silent(self, sign: object) -> bool:
        """`sign` is anything that each beat changes."""
        if sign != self._last:
            self._last, self._heard = sign, time.monotonic()
        return time.monotonic() - self._heard > SILENCE

    def pause(self) -> None:
        """Short at first, and never long."""
        time.sleep(min(1.0, 0.002 + self.waited / 10))
