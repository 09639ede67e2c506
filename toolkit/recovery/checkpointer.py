"""When a run saves, and which of its checkpoints it still needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.checkpoint.pruning import Retain
from toolkit.checkpoint.retention import CheckpointConfig, surplus
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.store import Manifest
from toolkit.core.config import is_multiple
from toolkit.core.guard import Guard
from toolkit.errors import TrainingError, UsageError
from toolkit.evaluation.best import Best
from toolkit.experiment.folder import RunFolder
from toolkit.files import Access
from toolkit.recovery.progress import Progress
from toolkit.recovery.state import RunState

_WARM_UP_STEPS = 8  # So long before a save, the memory for its copy is made ready.


class _Pending(NamedTuple):
    step: int
    best: dict[str, Any]


@dataclass
class Checkpointer:
    """Every rank makes the same calls. Without a run folder there is no saver, and nothing is saved."""

    config: CheckpointConfig
    folder: RunFolder | None
    saver: Saver | None
    progress: Progress
    state: RunState
    guard: Guard
    best: Best
    access: Access
    """Who may read the data."""
    on_checkpoint: Callable[[Path], None]

    def __post_init__(self) -> None:
        if not self.folder and self.config.upload:
            raise UsageError("--checkpoint.upload needs --output_dir, where checkpoints are written first.")
        if not self.folder and self.config.ends_with_best:
            raise UsageError("Ending with the best weights needs --output_dir. Give one, or --checkpoint.export last.")
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._saved_best: dict[str, Any] = {}
        self._pending: _Pending | None = None

    def begin(self) -> None:
        """Record the launch. Give a new run its way back to the start, or upload what an earlier launch did not."""
        self._saved_at = time.monotonic()
        if self.folder and self.saver:
            self.progress.record_launch(self.folder, trains=not self.state.finished)
            if self.progress.loader.length is None:  # The state of a stream holds rows.
                self.saver.restrict_stores(self.access)
        if self.saved_step is None and (self.config.at_start or self.guard.config.rollbacks):
            self.save(for_rollback=True)
        elif self.saver:
            self.saver.upload(self._retain())

    def loaded(self, is_saved_here: bool) -> None:
        """The run now stands at a checkpoint, which may be in another folder."""
        self.saved_step = self.state.step if is_saved_here else None
        self._saved_best = self.best.state_dict()

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        return 0 < self.config.minutes * 60 <= time.monotonic() - self._saved_at

    @property
    def is_writing(self) -> bool:
        """On this rank."""
        return self.saver is not None and self.saver.is_writing

    def save_if_due(self, wanted: bool, last: bool) -> None:
        """After a step. A save is `wanted` by a request, by the clock, or for a new best score."""
        step, every = self.state.step, self.config.every
        is_regular = is_multiple(step, every)
        if is_regular or wanted or last or is_multiple(step, self.config.milestones):
            self.save(for_rollback=is_regular, last=last)
        elif self.saver and self.config.background and every and every - step % every <= _WARM_UP_STEPS:
            self.saver.warm_up()

    def save(self, for_rollback: bool = False, last: bool = False) -> None:
        """Save this step. `last` is for the end of a launch: it waits, and fails if the save does."""
        if self.saver is None:
            return
        self.collect()
        self.progress.engine.use_evaluation_weights()
        step = self.state.step
        manifest = Manifest(
            step,
            anchor=for_rollback or self.state.finished,
            milestone=step > 0 and is_multiple(step, self.config.milestones),
            best_step=self.best.step if self.config.best else None,
            rollbacks=len(self.guard.rollbacks),
        )
        # The start's checkpoint is not worth keeping a copy's memory for.
        background = self.config.background and not last and step != self.progress.start
        self.saver.start(manifest, self.progress.state_dict(), self._retain(), background)
        self.saved_step, self._saved_at = step, time.monotonic()
        self._pending = _Pending(step, self.best.state_dict())
        if last or not self.config.background:
            self.collect(must_succeed=last)

    def collect(self, must_succeed: bool = False) -> None:
        """Wait for the save under way, if any, and announce it."""
        pending, self._pending = self._pending, None
        if not (self.saver and pending):
            return
        if path := self.saver.collect(must_succeed):
            self._saved_best = pending.best
            if pending.step != self.progress.start or self.config.at_start:
                self.on_checkpoint(path)
        elif self.config.best and self.best.step == pending.step:
            self.best.load_state_dict(self._saved_best)  # Or the best that there is would be pruned for a lost one.

    def _retain(self) -> Retain:
        start, guard_needs = self.progress.start, None
        if self.guard.config.rollbacks and not self.state.finished:
            guard_needs = self.guard.needs_before(start)
        return partial(surplus, config=self.config, guard_needs=guard_needs, start=start)

    def wait(self) -> None:
        """Let a write end, without the other ranks."""
        if self.saver:
            self.saver.wait()

    def finish_uploads(self, must_succeed: bool) -> None:
        error = self.saver.finish_uploads() if self.saver else None
        if error and must_succeed:
            raise TrainingError(f"The checkpoints are safe on this disk, but not uploaded: {error} Run again to retry.")
