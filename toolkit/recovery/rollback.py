"""Answer bad steps that persist, by going back to a checkpoint or by failing."""

from dataclasses import dataclass
from pathlib import Path

from toolkit.checkpoint.finder import Finder
from toolkit.checkpoint.retention import way_back
from toolkit.checkpoint.saved import Saved
from toolkit.console import log, plural
from toolkit.core.engine import Engine
from toolkit.core.guard import Guard
from toolkit.core.step import Step
from toolkit.errors import TrainingError
from toolkit.experiment.folder import RunFolder
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.position import RunPosition
from toolkit.recovery.trainer_state import TrainerState
from toolkit.recovery.weights import Weights


@dataclass
class Rollback:
    """Every rank makes the same calls. Without a run folder there is no way back."""

    engine: Engine
    folder: RunFolder | None
    finder: Finder | None
    guard: Guard
    position: RunPosition
    state: TrainerState
    weights: Weights
    checkpointer: Checkpointer

    def target(self, step: Step) -> Path | None:
        """After a step: the checkpoint to go back to, or None to carry on. It raises where neither will do."""
        guard = self.guard
        if self.position.finished and not self.engine.weights_are_finite():
            return self._find_target()
        if self.position.finished and self.position.updates and guard.fails_to_the_end(step.number):
            self.checkpointer.finish_save()
            raise self._failed_end(step)
        return self._find_target() if guard.in_trouble else None

    def _find_target(self) -> Path | None:
        guard, step = self.guard, self.position.step
        only_spikes = guard.in_trouble and guard.only_spikes
        if only_spikes and guard.is_shift(step):
            guard.accept_shift(step)
            return None
        self.checkpointer.finish_save()
        target = self._way_back(self.finder) if self.finder and guard.config.rollbacks else None
        if target is None and only_spikes:
            guard.accept_shift(step)
            return None
        if target is None or guard.exhausted:
            raise self._no_way_on(target)
        return target

    def _way_back(self, finder: Finder) -> Path | None:
        manifests, before = finder.manifests(), self.guard.needs_before(self.state.start_step)
        while target := way_back(manifests, before):
            if (problem := finder.fetch_and_verify(target.step)) is None:
                return finder.store.path(target.step)
            log.warning("%s cannot be used (%s), so the rollback goes further.", target.name, problem)
            before = target.step
        if outage := finder.outage():  # To go on without the rollback would make another run of it.
            raise TrainingError(
                f"Step {self.position.step} needs a rollback, and the checkpoint for it is only in the upload: "
                f"{outage}. Run the same command again once the store answers."
            )
        return None

    def go_back(self, target: Path) -> None:
        """The decision is written first, so that a kill from here on still skips the same batches."""
        assert self.folder and self.finder  # They have found the target.
        folder, guard, step, saved = self.folder, self.guard, self.position.step, Saved(target)
        trouble, rollback = self._trouble(), guard.decide_rollback(step, saved.manifest.step)
        self.engine.world.on_main(lambda: folder.write("rollbacks", guard.rollbacks))
        log.warning(
            "Step %d: %s. Rolling back to step %d, and skipping the batches %d-%d (rollback %d).",
            *(step, trouble, rollback["to"], rollback["first"], step, len(guard.rollbacks)),
        )
        self.state.load(saved)
        self.weights.refresh_best(saved.manifest.step)
        self.checkpointer.loaded(is_saved_here=True)
        self.checkpointer.drop_abandoned()

    def _trouble(self) -> str:
        if self.guard.in_trouble:
            return f"{plural(self.guard.bad_steps, 'bad step')} in a row"
        return "weights that are not finite"

    def _no_way_on(self, target: Path | None) -> TrainingError:
        rollbacks = len(self.guard.rollbacks)
        after = f", after {plural(rollbacks, 'rollback')}" if rollbacks else ""
        if target:
            checkpoint = f"The last good checkpoint is {target}."
        elif self.guard.config.rollbacks:
            checkpoint = "There is no checkpoint to roll back to."
        else:
            checkpoint = "Rollbacks are off (--guard.rollbacks 0)."
        sentences = [
            f"Training stopped at step {self.position.step}, with {self._trouble()}{after}.",
            checkpoint,
            "Look at the data of these steps (--skip_batches skips them), or lower --optim.lr.",
        ]
        if target and self.folder:
            sentences.append(f"To carry on with changed settings, add --output_dir {self.folder.path}.")
        return TrainingError(" ".join(sentences))

    def _failed_end(self, step: Step) -> TrainingError:
        first, last = self.guard.last_update + 1, step.number
        where = f", and --output_dir {self.folder.path}" if self.folder else ""
        return TrainingError(
            f"No step from {first} to the last, {last}, went well; in the last, {step.reason}. So the run has no "
            f"result. Look at their data, and run it again with --skip_batches {first}-{last} or a lower "
            f"--optim.lr{where}."
        )
