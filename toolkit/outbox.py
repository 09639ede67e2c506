"""Send to a service from a thread, so that one which hangs or fails holds nothing up."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from toolkit import liveness
from toolkit.side_channels import SideChannel, is_outage

SILENCE = 30.0  # Seconds after which a call that has not returned is reported.
MOST_KEPT = 100_000


@dataclass
class _Call:
    action: Callable[[], object]
    units: int
    is_needed: bool
    """Whether the later calls are of no use without it."""
    error: Exception | None = None

    def __call__(self) -> None:
        try:
            self.action()
        except Exception as error:
            self.error = error
            raise


class Outbox:
    """Makes its calls in order, all on one thread.

    A call that fails for the network or a disk is made again after the channel's pause. One that the service itself
    turns down is lost, since it could block the others for ever.
    """

    def __init__(self, channel: SideChannel) -> None:
        self.channel = channel
        self._calls: deque[_Call] = deque()
        self._changed = threading.Condition()
        self._busy_since: float | None = None
        self._failures = 0
        self._is_hurried = self._is_closed = False
        self._device_error: Exception | None = None
        threading.Thread(target=self._work, daemon=True, name=channel.name).start()

    def put(self, action: Callable[[], object], units: int = 1, is_needed: bool = False) -> None:
        """Never waits. A device error that an earlier call has met is raised here."""
        self._raise_device_error()
        with self._changed:
            if self._is_closed or (units and len(self._calls) >= MOST_KEPT):
                self.channel.lose(units)
                return
            self._calls.append(_Call(action, units, is_needed))
            self.channel.waiting += units
            self._changed.notify_all()
        if self._silence() > SILENCE and not self.channel.is_failing:
            self._report_silence()

    def hurry(self) -> None:
        """Try at once, whatever the pause."""
        with self._changed:
            self._is_hurried = True
            self._changed.notify_all()

    def wait(self, seconds: float, since: float) -> None:
        """After `hurry`: wait for all calls, until `seconds` after `since`, or until a try has to be repeated.

        A call that was under way before counts from its start, so a service that hangs is waited for only once.
        """
        with self._changed, liveness.no_timeout():
            left = seconds - max(self._silence(), time.monotonic() - since)
            self._changed.wait_for(lambda: not (self._calls and self._is_hurried), left)
            self._is_hurried = False
        self._raise_device_error()

    def close(self) -> None:
        """What is left is lost."""
        if self._busy_since is not None:
            self._report_silence()
        with self._changed:
            self.channel.lose(self.channel.waiting)
            self._is_closed, self.channel.waiting = True, 0
            self._calls.clear()
            self._changed.notify_all()

    def _silence(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _report_silence(self) -> None:
        self.channel.failed(f"it has not answered for {self._silence():.0f} s")

    def _raise_device_error(self) -> None:
        error, self._device_error = self._device_error, None
        if error:
            raise error

    def _work(self) -> None:
        while call := self._next():
            try:
                is_sent = self.channel.attempt(call, now=True)
            except Exception as error:
                is_sent, self._device_error = False, error
            self._note(call, is_sent)

    def _next(self) -> _Call | None:
        with self._changed:
            while not self._is_closed:
                # One call that was turned down says nothing of the next.
                is_paused = not self._is_hurried and (self._failures > 1 or (self._calls and self._calls[0].error))
                pause = self.channel.seconds_left if is_paused else 0.0
                if self._calls and not pause:
                    self._busy_since = time.monotonic()
                    return self._calls[0]
                self._changed.wait(pause or None)
        return None

    def _note(self, call: _Call, is_sent: bool) -> None:
        with self._changed:
            self._busy_since = None
            if self._is_closed:
                return
            self._failures = 0 if is_sent else self._failures + 1
            if not is_sent and (call.is_needed or (call.error and is_outage(call.error))):
                self._is_hurried = False
            else:
                self._calls.popleft()
                self.channel.waiting -= call.units
                self.channel.lose(0 if is_sent else call.units)
            self._changed.notify_all()


def wait_together(outboxes: Sequence[Outbox], seconds: float) -> None:
    """Give each one more try, and wait at most `seconds` in all."""
    since = time.monotonic()
    for outbox in outboxes:
        outbox.hurry()
    for outbox in outboxes:
        outbox.wait(seconds, since)


def close_together(outboxes: Sequence[Outbox], seconds: float) -> None:
    try:
        wait_together(outboxes, seconds)
    finally:
        for outbox in outboxes:
            outbox.close()
