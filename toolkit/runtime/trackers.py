"""The trackers of a run: TensorBoard, those that `--log.trackers` names, and the user's own."""

import atexit
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from accelerate import Accelerator
from accelerate.tracking import (
    LOGGER_TYPE_TO_CLASS,
    AimTracker,
    ClearMLTracker,
    GeneralTracker,
    MLflowTracker,
    WandBTracker,
)

from toolkit.core.config import LogConfig
from toolkit.errors import UsageError
from toolkit.experiment.record import config_text
from toolkit.outbox import close_together, wait_together
from toolkit.runtime import background_tracker
from toolkit.runtime.background_tracker import BackgroundTracker
from toolkit.runtime.tracked_run import Outcome, TrackedRun
from toolkit.settings import Settings, flat
from toolkit.side_channels import SideChannel, cause_of, say_losses

if TYPE_CHECKING:
    from toolkit.runtime.tensorboard_tracker import TensorBoard

FAREWELL = 10.0  # Seconds that the trackers together may hold up the end of a launch.
SLOW = 5.0  # Seconds. A tracker of the user's own that takes longer is then left out for twenty times as long.


class Trackers:
    """All are in `accelerator.trackers`, so `accelerator.log` reaches them too. Only the main process has any."""

    def __init__(
        self,
        config: LogConfig,
        settings: Settings,
        folder: Path | None,
        accelerator: Accelerator,
        tracking: Callable[[], Mapping[str, str]],
    ) -> None:
        self.config, self.settings, self.folder, self.accelerator = config, settings, folder, accelerator
        self._tracking = tracking
        self._board: TensorBoard | None = None
        self._named: list[BackgroundTracker] = []
        self._run: TrackedRun | None = None
        self._leaving = ExitStack()
        self._of_user: dict[int, _UsersTracker] = {}

    def open(self, step: int) -> None:
        if not self.accelerator.is_main_process:
            return
        atexit.unregister(self._close_at_exit)
        names = [name for name in dict.fromkeys(self.config.trackers) if name != "tensorboard"]
        if names and not self._run:
            self._start(names, step)
        if self.folder and self.config.tensorboard:
            from toolkit.runtime.tensorboard_tracker import TensorBoard  # Slow to import.

            self._board = TensorBoard(self.folder)
            self._board.rewind(step)
            self._board.log({"config": f"```yaml\n{config_text(self.settings)}```"}, step=step + 1)
            self.accelerator.trackers.append(self._board)

    def _start(self, names: list[str], step: int) -> None:
        config, tracking = self.config, self._tracking()
        given = {what for what, value in (("project", config.project), ("name", config.name)) if value}
        run_name = config.name or (self.folder.resolve().name if self.folder else tracking["id"][:8])
        # Numbers stay numbers, so that a sweep can be sorted by them.
        settings = {
            key: value if isinstance(value, int | float) else str(value) for key, value in flat(self.settings).items()
        }
        self._run = run = TrackedRun(
            tracking["id"], config.project or tracking["project"], run_name, given, settings, step
        )
        for name in names:
            try:
                tracker = self._make(LOGGER_TYPE_TO_CLASS[name], run)
            except (ImportError, ValueError) as error:
                raise UsageError(f"--log.trackers {name} cannot be used: {cause_of(error)}.") from error
            self._named.append(BackgroundTracker(name, tracker, settings))
            self.accelerator.trackers.append(self._named[-1])
        wait_together([tracker.outbox for tracker in self._named], background_tracker.PATIENCE)

    def _make(self, kind: type[GeneralTracker], run: TrackedRun) -> GeneralTracker:
        """Nothing connects before its `start`."""
        if kind is WandBTracker:
            from toolkit.runtime.wandb_tracker import WandB

            return WandB(run, seconds_to_finish=0.8 * FAREWELL)
        if kind is MLflowTracker:
            from toolkit.runtime.mlflow_tracker import MLflow

            tracker = MLflow(run)
            self._leaving.callback(tracker.leave)
            return tracker
        if kind is ClearMLTracker and "name" in run.given:
            return kind(run.project, task_name=run.name)
        title = run.name if kind is AimTracker else run.project  # Aim has no projects.
        return kind(title, str(self.folder or ".")) if kind.requires_logging_directory else kind(title)

    def rewind(self, step: int) -> None:
        """Only TensorBoard can drop what it has been sent."""
        if self._board:
            self._board.rewind(step)

    def log(self, values: Mapping[str, float], step: int) -> None:
        if not self.accelerator.is_main_process:
            return
        trackers: list[GeneralTracker] = self.accelerator.trackers
        for tracker in trackers:
            if isinstance(tracker, BackgroundTracker) or (self._board and tracker is self._board):
                tracker.log(dict(values), step=step)
            else:
                if id(tracker) not in self._of_user:
                    self._of_user[id(tracker)] = _UsersTracker(tracker)
                self._of_user[id(tracker)].log(dict(values), step)

    def close(self, outcome: Outcome | None) -> None:
        """A loop that is only paused has no outcome. It keeps the trackers that would take its return for a new run."""
        board, self._board = self._board, None
        if board:
            self._remove(board)
            board.finish()
        if not self._run:
            return
        outboxes = [tracker.outbox for tracker in self._named]
        if outcome is None:
            atexit.register(self._close_at_exit)
            wait_together([outbox for outbox in outboxes if not outbox.channel.is_failing], FAREWELL)
            return
        run, named, self._run, self._named = self._run, self._named, None, []
        run.outcome = outcome
        with self._leaving:
            for tracker in named:
                self._remove(tracker)
                tracker.finish()
            close_together(outboxes, FAREWELL)
            run.is_over = True

    def _close_at_exit(self) -> None:
        self.close("stopped")
        say_losses()

    def _remove(self, tracker: GeneralTracker) -> None:
        self.accelerator.trackers = [each for each in self.accelerator.trackers if each is not tracker]


class _UsersTracker:
    """One on an Accelerator that was passed. It may belong to the thread that started it, so it is called there."""

    def __init__(self, tracker: GeneralTracker) -> None:
        self.tracker, self._channel = tracker, SideChannel(f"Logging to {tracker.name}", "record")
        self._left_out_until = 0.0

    def log(self, values: dict[str, float], step: int) -> None:
        began = time.monotonic()
        if began < self._left_out_until:
            self._channel.lose(1)
            return
        self._channel.attempt(partial(self.tracker.log, values, step=step), loses=1)
        if (seconds := time.monotonic() - began) > SLOW:
            self._left_out_until = time.monotonic() + 20 * seconds
            self._channel.failed(f"it took {seconds:.0f} s for one record")
