"""What one thread can tell of another: whether it is alive, and where it is."""

import multiprocessing
import sys
import sysconfig
import time
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

import psutil

from toolkit.liveness import Activity

# Shares of one core that count as work. Idle threads of gloo and of trackers take some, and so does a polling loop.
_THREAD_SHARE, _PROCESS_SHARE = 0.01, 0.1
_LONG_WORK = ("importlib._bootstrap", "torch._dynamo.convert_frame", "torch._inductor.compile_fx")
_DEBUGGERS = ("bdb", "pydevd", "_pydevd_bundle.pydevd_frame")
_WAITING = ("torch.distributed.distributed_c10d", "torch.distributed.pipelining.schedules")
_LIBRARIES = ("<", *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
_TOOLKIT = str(Path(__file__).parent.parent)


class Vitals:
    """Of one watched thread. Where `any_work_counts`, it need not say that it is `working`."""

    def __init__(self, activity: Activity, any_work_counts: bool) -> None:
        self.activity, self._any_work_counts = activity, any_work_counts
        self._count = -1
        self._used: tuple[float, float, float] | None = None

    def has_moved(self) -> bool:
        """Since the last call."""
        activity = self.activity
        if activity.count != self._count or activity.is_exempt:
            self._count, self._used = activity.count, None
            return True
        if _is_within(_DEBUGGERS, [activity.thread]):
            return True
        # A backward pass is compiled in autograd's thread.
        may_be_long = self._any_work_counts or activity.work or _is_within(_LONG_WORK, list(sys._current_frames()))
        return bool(may_be_long) and self._is_busy()

    def _is_busy(self) -> bool:
        # The loop's work may be done by pools, workers and compilers. A save's is not, and training would hide a hang.
        of_process = _process_seconds() - time.thread_time() if self.activity.kind == "loop" else 0.0
        before, now = self._used, (time.monotonic(), _thread_seconds(self.activity.thread), of_process)
        self._used = now
        if before is None:
            return False
        elapsed, by_thread, by_process = (after - first for after, first in zip(now, before, strict=True))
        return by_thread > _THREAD_SHARE * elapsed or by_process > _PROCESS_SHARE * elapsed


def where(activity: Activity) -> str:
    """Completes "It was"."""
    frames = _frames(activity.thread)
    own = [frame for frame in frames if not frame.f_code.co_filename.startswith(_LIBRARIES)]
    own = own or [frame for frame in frames if frame.f_code.co_filename.startswith(_TOOLKIT)] or frames
    work = activity.work or ("saving a checkpoint" if activity.kind == "save" else None)
    place = f"in {own[0].f_code.co_qualname} ({own[0].f_code.co_filename}, line {own[0].f_lineno})" if own else "ending"
    return f"{work}, {place}" if work else place


def waits_for_a_rank(activity: Activity) -> bool:
    return any(frame.f_globals.get("__name__") in _WAITING for frame in _frames(activity.thread)[:1])


def stopped_workers() -> list[int]:
    """The process ids of those of a loader's workers that a signal has stopped."""
    return [child.pid for child in multiprocessing.active_children() if child.pid and is_stopped(child.pid)]


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    return False


def _frames(thread: int) -> list[FrameType]:
    """From the innermost outwards."""
    innermost = sys._current_frames().get(thread)
    return [frame for frame, _ in traceback.walk_stack(innermost)] if innermost else []


def _is_within(modules: tuple[str, ...], threads: list[int]) -> bool:
    return any(frame.f_globals.get("__name__") in modules for thread in threads for frame in _frames(thread))


def _thread_seconds(thread: int) -> float:
    if sys.platform != "linux":
        return time.process_time() - time.thread_time()
    with suppress(OSError):
        if thread in sys._current_frames():
            return time.clock_gettime(time.pthread_getcpuclockid(thread))
    return 0.0


def _process_seconds() -> float:
    """With its descendants, live and ended."""
    this, seconds = psutil.Process(), time.process_time()
    for process in (this, *this.children(recursive=True)):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.children_user + times.children_system
            seconds += 0.0 if process is this else times.user + times.system
    return seconds
