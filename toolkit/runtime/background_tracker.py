"""A tracker whose calls are made on a thread, as a side channel."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from accelerate.tracking import GeneralTracker
from torch import Tensor
from torch.utils._pytree import tree_map_only

from toolkit.outbox import Outbox, wait_together
from toolkit.side_channels import SideChannel

PATIENCE = 5.0  # Seconds that a start, or a call such as `log_artifact`, may hold up the run.


class BackgroundTracker(GeneralTracker):
    """It stands in `accelerator.trackers`, and has the methods of the tracker that it wraps."""

    requires_logging_directory = False

    def __init__(self, name: str, wrapped: GeneralTracker, settings: dict[str, Any]) -> None:
        self.name, self.wrapped = name, wrapped
        meanwhile = "The run goes on, and keeps the records until they can be sent."
        self.outbox = Outbox(SideChannel(f"Logging to {name}", "record", meanwhile))
        self._has_started = self._is_finished = False
        self.outbox.put(self._start, units=0, is_needed=True)
        self.store_init_configuration(settings)

    def _start(self) -> None:
        with _arguments.hidden():
            self.wrapped.start()
        self._has_started = True

    def start(self) -> None:
        """It has been asked to."""

    @property
    def tracker(self) -> Any:
        """The client's own object. Until that exists, one that does nothing, as Accelerate gives other processes."""
        return self.wrapped.tracker if self._has_started else GeneralTracker(_blank=True)

    def store_init_configuration(self, values: dict[str, Any]) -> None:
        self.outbox.put(partial(self.wrapped.store_init_configuration, dict(values)), units=0)

    def log(self, values: dict[str, Any], step: int | None = None, **kwargs: Any) -> None:
        values = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), dict(values))
        self.outbox.put(partial(self.wrapped.log, values, step=step, **kwargs))

    def finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            self.outbox.put(self.wrapped.finish, units=0)

    def __getattr__(self, name: str) -> Any:
        """Such as `log_images`."""
        if name == "wrapped":
            raise AttributeError(name)
        found = getattr(self.wrapped, name)
        return partial(self._call_and_wait, found) if callable(found) else found

    def _call_and_wait(self, method: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """The caller may go on to change what it has passed, or to delete a file."""
        results: list[object] = []
        self.outbox.put(lambda: results.append(method(*args, **kwargs)))
        if not self.outbox.channel.is_failing:
            wait_together([self.outbox], PATIENCE)
        return results[0] if results else None


class _Arguments:
    """Some trackers record the command line, with any secrets in it. Several may be starting at once."""

    def __init__(self) -> None:
        self._lock, self._starting = threading.Lock(), 0
        self._whole: list[str] = []
        self._short: list[str] = []

    @contextmanager
    def hidden(self) -> Iterator[None]:
        with self._lock:
            self._starting += 1
            if sys.argv is not self._short:
                self._whole, self._short = sys.argv, sys.argv[:1]
                sys.argv = self._short
        try:
            yield
        finally:
            with self._lock:
                self._starting -= 1
                if not self._starting and sys.argv is self._short:
                    sys.argv = self._whole


_arguments = _Arguments()
