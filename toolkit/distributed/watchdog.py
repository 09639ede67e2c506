"""The one end of every wait: a thread that ends the run when nothing has moved for `--parallel.timeout`."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import NoReturn, get_args

from toolkit import liveness, side_channels
from toolkit.console import log, printable
from toolkit.distributed import vitals
from toolkit.distributed.peers import ANSWER_SECONDS, RESUME, Failure
from toolkit.errors import TrainingError, some
from toolkit.liveness import Activity, Kind, Silence, within

KINDS: tuple[Kind, ...] = get_args(Kind)
HOOK_SECONDS = 5.0  # For `on_leave`, which sends an alert.
UNWIND_SECONDS = 10.0  # For a single process to leave the loop by the error that it is given.
_INTERRUPT = signal.SIGURG  # By default it is ignored, so one that comes late does no harm.
OnLeave = Callable[[Exception | None], None]
ADVICE = f"{RESUME} If it was only slow, raise --parallel.timeout, or do long work under `trainer.no_timeout()`."


class Watchdog:
    """That of a single process. It raises an error in the loop, so that a notebook survives."""

    def __init__(self, timeout_minutes: float) -> None:
        self.set_timeout(timeout_minutes)
        self.on_silence: Callable[[str], None] = lambda message: None
        """Gets the message before the process is ended from outside the loop."""
        self._on_leave: OnLeave | None = None
        self._vitals: dict[Activity, vitals.Vitals] = {}
        self._moves: Counter[Kind] = Counter()
        self._silences = {kind: Silence() for kind in KINDS}
        self._is_watching, self._ending = False, threading.Lock()

    def set_timeout(self, minutes: float) -> None:
        self.seconds = minutes * 60
        self.period = min(self.seconds / 20, 5.0)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Within the block, this thread must show progress."""
        if self._is_watching:  # As in an evaluation between two steps, or another run while this one is paused.
            with liveness.watched("loop"):
                yield
            return
        self._is_watching = True
        try:
            with liveness.watched("loop"), self._running():
                yield
        finally:
            self._is_watching, self._on_leave = False, None

    def ensuring(self, on_leave: OnLeave) -> OnLeave:
        """`on_leave`, for the loop to call. If the process is ended before that, the watchdog calls it."""

        def call(error: Exception | None) -> None:
            self._on_leave = None
            on_leave(error)

        self._on_leave = on_leave
        return call

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Between two steps of `steps()`. Nobody waits for a single process, which may stay there for good."""
        with liveness.no_timeout():
            yield

    @contextmanager
    def _running(self) -> Iterator[None]:
        done, errors = threading.Event(), list[str]()

        def interrupt(number: int, frame: FrameType | None) -> None:
            if errors and not done.is_set():
                raise liveness.StalledError(errors.pop())

        is_main = threading.current_thread() is threading.main_thread()
        before = signal.signal(_INTERRUPT, interrupt) if is_main else None
        threading.Thread(target=self._watch_alone, args=(done, errors), daemon=True, name="watchdog").start()
        try:
            yield
        finally:
            done.set()
            if is_main and threading.current_thread() is threading.main_thread():
                signal.signal(_INTERRUPT, before or signal.SIG_DFL)

    def _watch_alone(self, done: threading.Event, errors: list[str]) -> None:
        is_interactive = "ipykernel" in sys.modules or hasattr(sys, "ps1")
        while not done.wait(self.period):
            if not (kind := self._stalled(any_work_counts=True)):
                continue
            place = self._places().get(kind, "ending")
            message = f"The run made no progress {self._for_how_long()}. It was {place}. {ADVICE}"
            errors[:] = [message]
            signal.pthread_kill(threading.main_thread().ident or 0, _INTERRUPT)
            if done.wait(UNWIND_SECONDS):
                _limit_exit()
            elif self._stalled(any_work_counts=True) and not is_interactive:  # Unless a side channel took the error.
                self._tell(failure := Failure(f"error: {message}"))
                self._exit(failure)

    def _stalled(self, any_work_counts: bool) -> Kind | None:
        """Look at the watched threads. Returns the kind that has been silent for too long, if any."""
        self._vitals = {
            activity: self._vitals.get(activity) or vitals.Vitals(activity, any_work_counts or activity.kind == "save")
            for activity in liveness.activities()
        }
        self._moves.update(activity.kind for activity, own in self._vitals.items() if own.has_moved())
        of_save = self._sign("save")
        signs = {"save": of_save, "loop": (self._sign("loop"), of_save)}  # The loop may be waiting for the save.
        silent = {kind: self._silences[kind].seconds(signs[kind], self.period) for kind in KINDS}
        watched = {activity.kind for activity in self._vitals}
        return next((kind for kind in reversed(KINDS) if kind in watched and silent[kind] > self.seconds), None)

    def _sign(self, kind: Kind) -> object:
        return self._moves[kind]

    def _places(self) -> dict[str, str]:
        places: dict[str, str] = {activity.kind: vitals.where(activity) for activity in liveness.activities()}
        if "loop" in places and (stopped := vitals.stopped_workers()):
            places["loop"] = f"waiting for a loader worker that is stopped (process {some(stopped)})"
        return places

    def _for_how_long(self) -> str:
        span = f"{self.seconds:.3g} seconds" if self.seconds < 120 else f"{self.seconds / 60:g} minutes"
        return f"for {span} (--parallel.timeout)"

    def _tell(self, failure: Failure) -> None:
        """The terminal, the disk or a hook may be what hangs."""
        within(ANSWER_SECONDS, lambda: print(printable(failure.message), file=sys.stderr, flush=True))
        self._note(failure)
        if failure.is_silence and (on_leave := self._on_leave):
            within(HOOK_SECONDS, lambda: on_leave(TrainingError(failure.message.removeprefix("error: "))))

    def _note(self, failure: Failure) -> None:
        if failure.is_silence:
            within(ANSWER_SECONDS, lambda: self.on_silence(failure.message.removeprefix("error: ")))

    def _exit(self, failure: Failure) -> NoReturn:
        """An orderly exit would wait for threads and collectives that can no longer finish."""
        if failure.is_silence:
            within(1, lambda: log.debug("%s", failure.message))
        within(1, side_channels.say_losses)
        within(1, sys.stdout.flush)
        for child in multiprocessing.active_children():
            child.kill()
        os._exit(failure.status)


def _limit_exit() -> None:
    """The thread that hung may hang still, and Python waits for a pool's threads before any `atexit` function."""
    is_exiting = threading.Event()
    with suppress(RuntimeError):  # It is exiting already.
        threading._register_atexit(is_exiting.set)  # type: ignore[attr-defined]
        is_exiting.wait()
    time.sleep(UNWIND_SECONDS)
    if any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        os._exit(1)
