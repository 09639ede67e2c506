"""When a run saves, and which of its checkpoints it still needs."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.access import Access
from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.pruning import Retain
from toolkit.checkpoint.retention import surplus
from toolkit.checkpoint.saver import Saver
from toolkit.checkpoint.store import Manifest
from toolkit.console import log, plural
from toolkit.core.config import is_multiple
from toolkit.core.guard import Guard
from toolkit.disks import DiskFault
from toolkit.errors import TrainingError, UsageError
from toolkit.evaluation.best import Best
from toolkit.recovery.position import RunPosition
from toolkit.recovery.trainer_state import TrainerState

_WARM_UP_STEPS = 8  # So long before a save, the memory for its copy is made ready.
RETRY_SECONDS = 300.0
"""After a failed save, the next is tried and its failure said no later than this."""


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
        self._safe_step: int | None = None
        self._safe_at = self._saved_at
        self._failures, self._said_at = 0, 0.0

    def save_start_or_upload(self) -> None:
        """Give a new run its way back to the start, or upload what an earlier launch did not."""
        self._saved_at = self._safe_at = time.monotonic()
        if self.saver is None:
            return
        self.finish_save()
        if self.access:
            self.saver.restrict_stores(self.access)
        self.drop_abandoned()
        if (
            self.saved_step is None
            and self.position.step == self.state.start_step
            and (self.config.at_start or self.guard.config.rollbacks)
        ):
            self.save(is_rollback_target=True)

    def drop_abandoned(self) -> None:
        """Remove the checkpoints of the stretches that rollbacks have undone. The remote store follows when it can."""
        if self.saver:
            self.saver.stand_at(self.position.step, self.guard.returns, self._retain())

    def loaded(self, is_saved_here: bool) -> None:
        """The run now stands at a checkpoint, which may be in another folder."""
        self.saved_step = self._safe_step = self.position.step if is_saved_here else None
        self._saved_best = self.best.state_dict()

    @property
    def is_overdue(self) -> bool:
        """By this rank's clock."""
        waited = time.monotonic() - self._saved_at
        return 0 < self.config.minutes * 60 <= waited or (self._failures > 0 and waited >= RETRY_SECONDS)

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
        """The run's last is waited for, and so takes no copy."""
        coming = range(step + 1, step + 1 + _WARM_UP_STEPS)
        due = next((each for each in coming if is_multiple(each, self.config.every)), None)
        return due is not None and due < (self.position.last_step or math.inf)

    def save(self, is_rollback_target: bool = False, last: bool = False) -> None:
        """Save this step. `last` is for the end of a launch: it waits, and fails if the save does."""
        if self.saver is None:
            return
        self.finish_save()
        self.saver.layout.world.barrier()  # Or the others' saves would seem to hang, behind one rank's `on_checkpoint`.
        step = self.position.step
        replaces_start = self._failures > 0 and self._safe_step is None  # Or the guard would have no way back.
        manifest = Manifest(
            step,
            anchor=is_rollback_target or replaces_start or self.position.finished,
            milestone=step > 0 and is_multiple(step, self.config.milestones),
            best_step=self.best.step if self.config.best else None,
            rollbacks=len(self.guard.rollbacks),
            returns=self.guard.returns,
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
        outcome = self.saver.finish_save()
        if isinstance(outcome, DiskFault):
            self._save_failed(pending.step, outcome, must_succeed)
        elif outcome:
            if self._failures:
                log.info("Step %d is saved, after %s.", pending.step, plural(self._failures, "failed save"))
            self._saved_best, self._failures = pending.best, 0
            self._safe_step, self._safe_at = pending.step, time.monotonic()
            if pending.step != self.state.start_step or self.config.at_start:
                self.on_checkpoint(outcome)

    def _save_failed(self, step: int, fault: DiskFault, is_last: bool) -> None:
        """Training goes on however often this happens: to end the run would lose for certain what is now at risk."""
        self.saved_step, now = self._safe_step, time.monotonic()
        self._failures += 1
        failure = f"The checkpoint of step {step} could not be saved: {fault.cause}."
        safe = "The run has none yet." if self._safe_step is None else f"That of step {self._safe_step} is unharmed."
        if is_last:
            raise TrainingError(f"{failure} {safe} {fault.advice}, and run the same command again.")
        if self._failures == 1:
            log.error("%s %s %s. Training goes on, and the save is tried again.", failure, safe, fault.advice)
            self._said_at = self._saved_at
        elif now - self._said_at >= RETRY_SECONDS:
            log.error(
                "Nothing has been saved for %s, in %d tries: %s. A stop or a crash now would lose %s. %s.",
                plural(round((now - self._safe_at) / 60), "minute"),
                *(self._failures, fault.cause),
                *(plural(self.position.step - (self._safe_step or self.state.start_step), "step"), fault.advice),
            )
            self._said_at = self._saved_at
        if self.config.best and self.best.step == step:
            # Go back to the best before it, so that pruning keeps that.
            log.warning("The weights of step %d were the best so far, and the run cannot end with them.", step)
            self.best.load_state_dict(self._saved_best)

    def _retain(self) -> Retain:
        start, guard_needs = self.state.start_step, None
        if self.guard.config.rollbacks and not self.position.finished:
            guard_needs = self.guard.needs_before(start)
        return partial(surplus, config=self.config, guard_needs=guard_needs, start=start)

    def wait(self) -> None:
        """As the loop is left: let a write end, without the other ranks."""
        if self.saver:
            self.saver.wait()
            self.saver.free_staging()
            self.saver.stop_retrying_uploads()

    def postpone_uploads(self) -> None:
        """Leave them to the next launch, which will find this disk."""
        if self.saver and self.config.upload:
            self.saver.postpone_uploads()
            log.info("What is not uploaded yet is left to the next launch.")

    def finish_uploads(self) -> None:
        """The upload may be the only copy that outlives this launch."""
        if self.saver and (cause := self.saver.finish_uploads()):
            raise TrainingError(
                f"The checkpoints are on this disk, but not uploaded: {cause}. Run the same command again to retry."
            )
