"""The one policy for what a run can do without: logs, trackers, notes, alerts, pruning and uploads.

A channel that fails warns once with the cause, counts what it loses, is tried again after a growing pause, and says
when it works again. It never ends the run. An error of the device is not the channel's, and is always raised.
"""

import errno
import logging
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator

FIRST_PAUSE, LONGEST_PAUSE = 1.0, 120.0  # Seconds after a failure. The pause doubles with each one in a row.
_OUTAGES_SAID = 3  # Later ones of the same channel go to the log file only.

_DEVICE_ERRORS = {"OutOfMemoryError", "AcceleratorError", "CudaError", "DistError"}  # torch's, which is not imported.
_DEVICE_WORDS = re.compile(
    r"\b(CUDA|HIP|MPS|NCCL|cuDNN) (\w+ )?(error|out of memory)|CUBLAS_STATUS|device-side assert|can't allocate memory"
)
_CAUSES = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "the disk quota is used up",
    errno.EROFS: "the folder is read-only",
    errno.EACCES: "permission is denied",
    errno.EPERM: "permission is denied",
    errno.ECONNREFUSED: "the connection was refused",
    errno.EPIPE: "the pipe is closed",
}

_log = logging.getLogger("toolkit")  # `console` is above this module, since the terminal is a side channel too.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
_troubled: dict["SideChannel", None] = {}  # Those that `say_losses` has yet to speak of, in order.


class SideChannel:
    """Any thread may use it."""

    def __init__(self, name: str, unit: str, meanwhile: str = "The run goes on.") -> None:
        """`name` begins a sentence, such as "Writing to TensorBoard". `unit` is what it counts, in the singular."""
        self.name, self.unit, self.meanwhile = name, unit, meanwhile
        self.waiting = 0
        """The units that its owner keeps for a later try. Those still kept at the end are reported as lost."""
        self.lost = 0
        self.cause = ""
        """Of the last failure."""
        self.is_failing = False
        self._outages, self._pause, self._due = 0, 0.0, 0.0

    @property
    def seconds_left(self) -> float:
        """Until the next try is due."""
        return max(0.0, self._due - time.monotonic())

    def attempt(self, action: Callable[[], object], *, loses: int = 0, now: bool = False) -> bool:
        """Call `action`, unless the channel is in its pause. Returns whether it was done.

        If it was not, `loses` units are counted as lost. `now` ignores the pause, for what gets no later chance.
        """
        if self.seconds_left and not now:
            self.lose(loses)
            return False
        handled = sys.exception()
        try:
            action()
        except Exception as error:
            if is_device_error(error):
                raise
            self.lose(loses)
            self.failed(cause_of(error, after=handled))
            return False
        self.worked()
        return True

    def lose(self, units: int) -> None:
        with _lock:
            if units:
                self.lost += units
                _troubled[self] = None

    def failed(self, cause: str) -> None:
        """For a failure that is no exception, such as a wait that ran out. `cause` is a clause."""
        with _lock:
            begins, self.is_failing, self.cause = not self.is_failing, True, cause
            self._outages += begins
            self._pause = FIRST_PAUSE if begins else min(2 * self._pause, LONGEST_PAUSE)
            self._due = time.monotonic() + self._pause
            _troubled[self] = None
            outages = self._outages
        if begins:
            last = " Its later failures go to the log file only." if outages == _OUTAGES_SAID else ""
            level = logging.WARNING if outages <= _OUTAGES_SAID else logging.DEBUG
            _say(level, f"{self.name} failed: {cause}. {self.meanwhile}{last}")

    def worked(self) -> None:
        with _lock:
            ends, self.is_failing, self._due = self.is_failing, False, 0.0
        if ends:
            _say(logging.INFO if self._outages <= _OUTAGES_SAID else logging.DEBUG, f"{self.name} works again.")


def say_losses() -> None:
    """The last lines of a launch: what each channel of this process has lost since the last call."""
    with _lock:
        losses = [(channel, channel.lost + channel.waiting) for channel in _troubled]
        for channel in _troubled:
            channel.lost = 0
        _troubled.clear()
    for channel, units in losses:
        if units:
            amount = f"{units:,} {channel.unit}{'' if units == 1 else 's'}"
            _say(logging.WARNING, f"{channel.name} missed {amount}: {channel.cause or 'it fell behind'}.")


def _say(level: int, text: str) -> None:
    _log.log(level, "%s", text, extra={"from_any_rank": True})  # Each host has disks of its own.


def is_device_error(error: BaseException) -> bool:
    """A GPU reports an error at some later call, which may be one that writes a file."""
    if isinstance(error, MemoryError) or _DEVICE_ERRORS & {kind.__name__ for kind in type(error).__mro__}:
        return True
    if type(error) is RuntimeError and _DEVICE_WORDS.search(str(error)):  # A server's error may have the words too.
        return True
    wrapped = error.__cause__
    return wrapped is not None and wrapped is not error and is_device_error(wrapped)


def is_outage(error: BaseException) -> bool:
    """Whether the network or a disk is behind it, so that the same call may succeed later."""
    errors = [link for link in _chain(error, None) if isinstance(link, OSError)]
    return any(not _is_the_calls_own(each) for each in errors)


def _is_the_calls_own(error: OSError) -> bool:
    """A file that is gone, or a request that a server has refused, as `requests` reports it."""
    status = getattr(getattr(error, "response", None), "status_code", None)
    return isinstance(error, FileNotFoundError | IsADirectoryError | NotADirectoryError) or is_refusal(status)


def is_refusal(status: int | None) -> bool:
    """An HTTP status that the same request would get again."""
    return status is not None and 400 <= status < 500 and status not in (408, 429)


def cause_of(error: BaseException, after: BaseException | None = None) -> str:
    """A clause, such as "the disk is full", from however deep a library has wrapped it.

    `after` is an unrelated error that was being handled at the time.
    """
    for link in _chain(error, after):
        if isinstance(link, OSError) and isinstance(link.errno, int) and link.strerror:
            return _CAUSES.get(link.errno) or link.strerror[0].lower() + link.strerror[1:]
        if from_rust := rust_os_error(link):
            return cause_of(from_rust)
        if isinstance(link, TimeoutError) and link is not error:
            return "it did not answer in time"
    first_line = str(error).strip().partition("\n")[0][:200].rstrip(".")
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__


def rust_os_error(error: BaseException) -> OSError | None:
    """safetensors and tokenizers give the error's number only in their message."""
    number = re.search(r"(?:\(os error |Os \{ code: )(\d+)", str(error))
    return OSError(int(number[1]), os.strerror(int(number[1]))) if number else None


def _chain(error: BaseException | None, end: BaseException | None) -> Iterator[BaseException]:
    seen = {id(end)}
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__
