"""The note that `toolkit status` reads."""

import time
from typing import Any

from toolkit.console import printable
from toolkit.distributed.world import World
from toolkit.experiment.folder import RunFolder
from toolkit.recovery.position import RunPosition

_EVERY = 5.0  # Seconds between notes while the run trains.
_LONGEST_ERROR = 600  # Characters, so that the note stays within the one block that it has on a full disk.


class Status:
    def __init__(self, world: World, folder: RunFolder | None, position: RunPosition) -> None:
        self.world, self.folder, self.position = world, folder, position
        self._first_step, self._began, self._written = 0, 0.0, 0.0

    def start_timing(self) -> None:
        self._first_step, self._began = self.position.step, time.monotonic()

    def refresh(self) -> None:
        if time.monotonic() - self._written > _EVERY:
            self.write("running")

    def write(self, word: str, error: Exception | None = None) -> None:
        """The main process writes it; of an error, the first rank to meet one does."""
        self._written = time.monotonic()
        if not self.folder or not (self.world.is_first("error note") if error else self.world.is_main):
            return
        note: dict[str, Any] = {"state": word, "step": self.position.step, "last_step": self.position.last_step}
        if error:
            note["error"] = printable(f"{type(error).__name__} on rank {self.world.rank}: {error}")[:_LONGEST_ERROR]
        steps = self.position.step - self._first_step
        if word != "finished" and steps > 0:
            note["step_seconds"] = (self._written - self._began) / steps
        if self.folder.read("status") != note:
            self.folder.write("status", note, in_place=True)
