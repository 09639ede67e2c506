"""How work shows that it is alive. `distributed/watchdog.py` ends a job that shows nothing for `--parallel.timeout`.

Each call concerns only the thread that makes it, so a busy upload cannot hide a loop that hangs. In a thread that is
not watched, the calls do nothing.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from toolkit.errors import TrainingError

T = TypeVar("T")
Kind = Literal["loop", "save"]


class StalledError(TrainingError):
    """Raised in the loop of a single process, wherever it stands."""


@dataclass(eq=False)
class Activity:
    """What a watched thread is doing. That thread writes it, and the watchdog reads it."""

    kind: Kind
    thread: int = field(default_factory=threading.get_ident)
    count: int = 0
    work: str | None = None
    """Set within `working`."""
    is_exempt: bool = False
    has_ended: bool = False


_watched: dict[int, Activity] = {}
_outside: dict[int, Activity] = {}


def outside() -> Activity:
    """What this thread does while it is not watched, as before and after the loop."""
    return _outside.setdefault(threading.get_ident(), Activity("loop"))


def activities() -> list[Activity]:
    return list(_watched.values())


def progress() -> None:
    """One more piece of some long work is done: a batch, a tensor, a block of bytes."""
    if activity := _watched.get(threading.get_ident()):
        activity.count += 1


@contextmanager
def working(what: str) -> Iterator[None]:
    """For a long call that cannot report `progress`. It is alive while it uses the CPU, so a hung write still ends.

    `what` completes "while", as in "writing the model". Keep a device's collectives out, since waiting for one spins.
    """
    activity = _watched.get(threading.get_ident()) or Activity("loop")
    before, activity.work = activity.work, what
    activity.count += 1
    try:
        yield
    finally:
        activity.work = before
        activity.count += 1


@contextmanager
def no_timeout() -> Iterator[None]:
    """For a wait that has an end of its own, or that the user answers for."""
    thread = threading.get_ident()
    activity = _watched.get(thread) or _outside.get(thread) or Activity("loop")
    before, activity.is_exempt = activity.is_exempt, True
    try:
        yield
    finally:
        activity.count += 1
        activity.is_exempt = before


@contextmanager
def watched(kind: Kind) -> Iterator[None]:
    """Within the block, this thread or its counterpart on another rank must show progress."""
    thread = threading.get_ident()
    activity, outer = Activity(kind), _watched.get(thread)
    _watched[thread] = activity
    try:
        yield
    finally:
        activity.has_ended = True
        if _watched.get(thread) is activity:  # A paused loop may be closed while a later one runs.
            del _watched[thread]
            if outer and not outer.has_ended:
                _watched[thread] = outer


class Silence:
    """For how long a sign has not changed. Of a gap between two looks, as in a suspended job, only a little counts."""

    def __init__(self) -> None:
        self._sign: object = None
        self._seconds, self._looked = 0.0, time.monotonic()

    def seconds(self, sign: object, period: float) -> float:
        """Look now. `period` is the time that should have passed since the last look."""
        now = time.monotonic()
        self._seconds = self._seconds + min(now - self._looked, 2 * period) if sign == self._sign else 0.0
        self._sign, self._looked = sign, now
        return self._seconds


def within(seconds: float, action: Callable[[], T]) -> T | None:
    """Call what may block for ever. None if it takes longer, or if a store, a disk or a terminal fails."""
    results: list[T] = []

    def run() -> None:
        with suppress(RuntimeError, OSError, ValueError):
            results.append(action())

    thread = threading.Thread(target=run, daemon=True, name="bounded-call")
    thread.start()
    thread.join(seconds)
    return results[0] if results else None
