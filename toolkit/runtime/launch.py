"""What a launch holds open around the loop: the run's folder, its logs and the signals."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from toolkit.console import log, log_file
from toolkit.core.engine import Engine
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import last_record
from toolkit.experiment.sharing import claim
from toolkit.loader.loader import Loader
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.position import RunPosition
from toolkit.runtime.control import REQUEUE, Control, Requests
from toolkit.runtime.logs import Logs
from toolkit.runtime.status import Status
from toolkit.runtime.tracked_run import Outcome
from toolkit.side_channels import say_losses


class Launch:
    """A launch lasts until the run finishes or is stopped. A `break` out of the loop only pauses it."""

    def __init__(
        self,
        folder: RunFolder | None,
        position: RunPosition,
        engine: Engine,
        loader: Loader,
        logs: Logs,
        checkpointer: Checkpointer,
    ) -> None:
        self.folder, self.position, self.engine, self.loader = folder, position, engine, loader
        self.logs, self.checkpointer, self.world = logs, checkpointer, engine.world
        self.control, self.status = Control(self.world, folder), Status(self.world, folder, position)
        self.is_under_way = False
        """From the first `accept` until the run finishes or is stopped, through any `break` in between."""
        self.steps = 0
        self._is_accepted, self._held, self._training = False, ExitStack(), ExitStack()
        self._log_file: logging.Handler | None = None

    @contextmanager
    def holding_the_folder(self, on_leave: Callable[[Exception | None], None]) -> Iterator[None]:
        """Keep other runs out. However the block is left, note why, and close what was opened in it."""
        error, self._is_accepted = None, False
        with self._held:
            if self.folder:
                self._held.enter_context(claim(self.world, self.folder))
            try:
                with self._training:
                    try:
                        yield
                    except Exception as raised:
                        error = raised
                        raise
                    finally:
                        self._note_end(error)
                        on_leave(error)
            finally:
                self._close_side_channels(error)

    def _close_side_channels(self, error: Exception | None) -> None:
        """Each gets a last try, and the last lines say what is lost."""
        self.logs.close(self._outcome(error))
        if self.folder:
            self.folder.flush()
        if self._log_file:
            self._log_file.flush()
        self._log_file = None
        say_losses()

    def _outcome(self, error: Exception | None) -> Outcome | None:
        if error:
            return "failed"
        if self.is_under_way:
            return None
        return "finished" if self.position.finished else "stopped"

    def _note_end(self, error: Exception | None) -> None:
        if isinstance(error, UsageError) and not self._is_accepted:
            if self.folder:
                self.folder.refused = True  # A launch that is refused changes nothing.
        elif error:
            self.status.write("failed", error)
        else:
            self.status.write("finished" if self.position.finished and not self.is_under_way else "stopped")

    def last_record(self, folder: RunFolder) -> dict[str, float]:
        """The metrics that were last logged, up to the step that the run stands at."""
        return self.world.on_main(lambda: last_record(folder.metrics, self.position.step))

    def open_log_file(self) -> None:
        if self.folder:
            path = self.folder.path / "logs" / f"rank-{self.world.rank}.log"
            self._log_file = self._held.enter_context(log_file(path))

    def open_for_training(self) -> None:
        """Listen for signals, and open the logs. What an earlier launch logged beyond this step is dropped."""
        self._held.enter_context(self.control.listening())
        self._training.callback(self._close_after_training)
        self.logs.open(self.position.step)
        self.logs.show_progress(self.position.step, self.position.last_step)

    def _close_after_training(self) -> None:
        try:
            self.engine.discard()
            self.engine.use_evaluation_weights()
        finally:  # A device that has failed must not cost a checkpoint that is being written.
            self.loader.stop_workers()
            self.checkpointer.wait()

    def accept(self) -> None:
        """From here on, an error counts as a failure of the run, and no longer as a refusal of the launch."""
        if not self.is_under_way:
            self.is_under_way, self.steps = True, 0
        self._is_accepted = True
        self.status.start_timing()
        if not self.position.finished:
            self.status.write("running")

    def count_step(self) -> None:
        self.steps += 1
        self.status.refresh()

    def sync_requests(self, stop_after: int | None, time_limit: float | None) -> Requests:
        """Take the requests to stop or save that have reached any rank. Every rank calls it once after each step."""
        requests = self.control.agree(
            self.position.step,
            out_of_steps=stop_after is not None and self.steps >= stop_after,
            minutes=time_limit,
            save=self.checkpointer.is_overdue,
            is_writing=self.checkpointer.is_writing,
        )
        if requests.stop == REQUEUE and not self.position.finished:
            self.checkpointer.postpone_uploads()
        return requests

    def say_stop(self, reason: str | None) -> None:
        how = "Run the same command again" if self.folder else "Call fit() again"
        log.info("Stopped after step %d, by %s. %s to carry on.", self.position.step, reason, how)

    def end(self) -> None:
        self.control.obeyed(self.position.step)
        self.is_under_way = False
