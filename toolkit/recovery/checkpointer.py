"""When a run saves, and which of its checkpoints it still needs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.pruning import Retain
from toolkit.checkpoint.retention import surplus
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.store import Manifest
from toolkit.console import log
from toolkit.core.config import is_multiple
from toolkit.core.guard import Guard
from toolkit.errors import TrainingError, UsageError
from toolkit.evaluation.best import Best
from toolkit.files import Access
from toolkit.recovery.position import RunPosition
from toolkit.recovery.trainer_state import TrainerState

_WARM_UP_STEPS = 8  # So long before a save, the memory for its copy is made ready.


class _Pending(NamedTuple):
    step: int
    best: dict[str, Any]


@dataclass
class Checkpointer:
    """Every rank makes the same calls. Without a run folder there is no saver, and nothing is saved."""

    config: CheckpointConfig
    saver: Saver | None
    state: TrainerState
    position: RunPosition
    guard: Guard
    best: Best
    access: Access | None
    """Who may read the checkpoints, where they hold some of the data."""
    on_checkpoint: Callable[[Path], None]

    def __post_init__(self) -> None:
        if not self.saver and self.config.upload:
            raise UsageError("--checkpoint.upload needs --output_dir, where checkpoints are written first.")
        if not self.saver and self.config.ends_with_best:
            raise UsageError("Ending with the best weights needs --output_dir. Give one, or --checkpoint.export last.")
        self.saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._saved_best: dict[str, Any] = {}
        self._pending: _Pending | None = None

    def save_start_or_upload(self) -> None:
        """Give a new run its way back to the start, or upload what an earlier launch did not."""
        self._saved_at = time.monotonic()
        if self.saver is None:
            return
        self.saver.postpone_uploads(False)
        if self.access:
            self.saver.restrict_stores(self.access)
        if self.saved_step is None and (self.config.at_start or self.guard.config.rollbacks):
            self.save(is_rollback_target=True)
        else:
            self.saver.upload(self._retain())

    def loaded(self, is_saved_here: bool) -> None:
        """The run now stands at a checkpoint, which may be in another folder."""
        self.saved_step = self.position.step if is_saved_here else None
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
        step = self.position.step
        is_rollback_target = is_multiple(step, self.config.every)
        if is_rollback_target or wanted or last or is_multiple(step, self.config.milestones):
            self.save(is_rollback_target, last)
        elif self.saver and self.config.background and self._save_is_near(step):
            self.saver.warm_up()

    def _save_is_near(self, step: int) -> bool:
        return any(is_multiple(step + ahead, self.config.every) for ahead in range(1, _WARM_UP_STEPS + 1))

    def save(self, is_rollback_target: bool = False, last: bool = False) -> None:
        """Save this step. `last` is for the end of a launch: it waits, and fails if the save does."""
        if self.saver is None:
            return
        self.finish_save()
        step = self.position.step
        manifest = Manifest(
            step,
            anchor=is_rollback_target or self.position.finished,
            milestone=step > 0 and is_multiple(step, self.config.milestones),
            best_step=self.best.step if self.config.best else None,
            rollbacks=len(self.guard.rollbacks),
        )
        # The start's checkpoint is not worth keeping a copy's memory for.
        background = self.config.background and not last and step != self.state.start_step
        self.saver.start(manifest, self.state.state_dict(), self._retain(), background)
        self.saved_step, self._saved_at = step, time.monotonic()
        self._pending = _Pending(step, self.best.state_dict())
        if last or not self.config.background:
            self.finish_save(must_succeed=last)

    def finish_save(self, must_succeed: bool = False) -> None:
        """Wait for the save under way, if any, and tell the hooks of it."""
        pending, self._pending = self._pending, None
        if not (self.saver and pending):
            return
        if path := self.saver.finish_save(must_succeed):
            self._saved_best = pending.best
            if pending.step != self.state.start_step or self.config.at_start:
                self.on_checkpoint(path)
        elif self.config.best and self.best.step == pending.step:
            # The new best was not saved. Go back to the one before, so that pruning keeps that.
            self.best.load_state_dict(self._saved_best)

    def _retain(self) -> Retain:
        start, guard_needs = self.state.start_step, None
        if self.guard.config.rollbacks and not self.position.finished:
            guard_needs = self.guard.needs_before(start)
        return partial(surplus, config=self.config, guard_needs=guard_needs, start=start)

    def wait(self) -> None:
        """Let a write end, without the other ranks."""
        if self.saver:
            self.saver.wait()

    def postpone_uploads(self) -> None:
        """Leave them to the next launch, which will find this disk."""
        if self.saver and self.config.upload:
            self.saver.postpone_uploads(True)
            log.info("What is not uploaded yet is left to the next launch.")

    def finish_uploads(self, must_succeed: bool) -> None:
        error = self.saver.finish_uploads() if self.saver else None
        if error and must_succeed:
            raise TrainingError(f"The checkpoints are safe on this disk, but not uploaded: {error} Run again to retry.")
