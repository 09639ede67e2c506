"""Choose the checkpoint that a launch goes on from, see that it may, and say what has changed."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.finder import Finder, chosen
from toolkit.checkpoint.saved import Saved
from toolkit.console import log
from toolkit.core.guard import Guard
from toolkit.distributed.world import World
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.history import PASSING
from toolkit.experiment.metrics_file import find_record
from toolkit.experiment.record import as_stored
from toolkit.loader.order import Cursor
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.identity import differences
from toolkit.recovery.position import RunPosition
from toolkit.recovery.trainer_state import TrainerState
from toolkit.recovery.weights import Weights
from toolkit.settings import flat

_UNREMARKABLE = {"output_dir", *PASSING}
# A finished run may be given these anew: they say where something is, which is known by its content, or how long it is.
_BESIDE_TRAINING = ("data.", "model.name", "model.tokenizer", "teacher.", "max_steps", "epochs", "max_tokens")
_BEFORE_ANNEALING = {"optim.lr", "schedule.floor", "schedule.warmup_steps", "schedule.warmup_fraction"}


@dataclass
class Resume:
    """Every rank makes the same calls."""

    config: CheckpointConfig
    world: World
    folder: RunFolder | None
    finder: Finder | None
    state: TrainerState
    position: RunPosition
    guard: Guard
    weights: Weights
    checkpointer: Checkpointer
    has_restored: bool = False
    preloaded: Path | None = None
    """The checkpoint whose weights the model was filled with, in place of its first ones."""

    def __post_init__(self) -> None:
        self.identity, self.history = self.state.identity, self.state.history
        self.loader, self.schedules = self.state.loader, self.state.schedules

    def run(self) -> None:
        """Go on from the folder's newest checkpoint, or else from the chosen one. The folder must be claimed."""
        if self.folder and self.finder:
            noted = self.world.on_main(partial(self.folder.read, "rollbacks", []))
            self.guard.rollbacks = max(noted, self.guard.rollbacks, key=len)
            newest = max((manifest.step for manifest in self.finder.manifests()), default=0)
            if self.has_restored and newest <= self.position.step:  # No other process has trained here meanwhile.
                return
            self.finder.clear_leftovers()
            if path := self.finder.newest():
                self._continue(Saved(path), self.folder)
                self.finder.set_damaged_aside()
                if len(self.guard.rollbacks) > len(noted):  # The note was lost, and the checkpoint has them too.
                    self.world.on_main(partial(self.folder.write, "rollbacks", self.guard.rollbacks))
                self.has_restored = True
        if not self.has_restored:
            self._start()
            self.has_restored = True

    def _continue(self, saved: Saved, folder: RunFolder) -> None:
        self.history.continue_from(saved.state["record"], folder)
        asked, (origin, _) = self.config.resume, self.history.record.origin
        if asked and asked != origin and Path(asked).resolve() != saved.folder.resolve():
            raise UsageError(
                f"{folder.path} already holds a run, which --checkpoint.resume would overwrite. "
                "Branch into a new --output_dir, or drop that flag to go on with the run."
            )
        has_new_data = bool(self.identity.data_changes(saved))
        self._restore(saved, restart_data=has_new_data, branches=False)
        # New data is a new start: no rollback may go back across it.
        self.state.start_step = self.position.step if has_new_data else saved.state["start"]
        self.checkpointer.loaded(is_saved_here=not has_new_data)

    def _start(self) -> None:
        """A new run, or a branch."""
        if self.folder:
            _refuse_to_overwrite(self.folder)
        if self.preloaded and not self.config.resume:
            raise UsageError(f"{self.preloaded} is gone, and the model has its weights. Load the model again.")
        if self.schedules.anneals and (self.config.weights_only or not self.config.resume):
            raise UsageError(
                "--schedule.name anneal goes on from a checkpoint's learning rate and optimizer. Name one with "
                "--checkpoint.resume, without --checkpoint.weights_only; or use --schedule.name linear."
            )
        if not self.config.resume:
            self.identity.decide({}, other_data=False)
            return
        saved = Saved(chosen(self.world, self.config.resume))
        if self.config.weights_only:
            self.weights.start_from(saved)
            return
        if saved.manifest.weights_only:
            raise UsageError(f"{saved.folder} holds only weights. Start from them with --checkpoint.weights_only.")
        self._restore(saved, restart_data=self.config.restart_data, branches=True)
        self.state.start_step = self.position.step
        self.checkpointer.loaded(is_saved_here=False)

    def _restore(self, saved: Saved, restart_data: bool, branches: bool) -> None:
        schedules, loader = self.schedules, self.loader
        self.identity.refuse_other_run(saved, len(self.state.groups_in(saved)))
        new_cursor = self._cursor_in_new_data(saved, restart_data, branches)
        self.state.load(saved, new_cursor)
        if new_cursor:
            self.guard.forget()
        if branches:
            self.weights.forget_best()  # It is in the other run's folder.
        elif not self.weights.best.is_from_hooks:  # Those have not started yet.
            self.weights.refresh_best(self.position.step)
        if flag := self.position.passed_length():
            raise UsageError(
                f"{saved.folder} is at step {self.position.step}, which is past {flag}. Ask for more, or start a new "
                "run in another --output_dir."
            )
        self.identity.adopt_decisions_of(saved, self.position.step if new_cursor else None)
        if self.position.finished:
            self._refuse_change_after_the_end(saved)
            return

        if schedules.anneals:
            self._refuse_useless_annealing(saved)
        elif schedules.warmup_differs and self._gives_other_warmup(saved):
            raise UsageError(
                f"The warm-up of {saved.folder} was fixed at {schedules.describe_warmup()}. Drop the "
                "--schedule.warmup flags, or start from its weights alone with --checkpoint.weights_only."
            )
        if loader.length is None:
            loader.peek()  # An iterable shows only now whether it has the same rows.
        log.info("Resuming from %s%s.", saved.folder, ", with the data from its start" if restart_data else "")
        self._say_changes(saved)
        if schedules.anneals:
            rate = schedules.current()["train/lr"]
            log.info("Annealing: the learning rate falls from %.3g to zero over the rest of the run.", rate)
        elif schedules.warmup_is_shorter:  # As after a short trial run.
            log.warning("The warm-up stays at %s, as at the run's first launch.", schedules.describe_warmup())

    def _cursor_in_new_data(self, saved: Saved, restart_data: bool, branches: bool) -> Cursor | None:
        """None where the checkpoint's own place holds."""
        if self.config.restart_data:
            return self.loader.start if restart_data else None
        if branches and (cursor := self.identity.cursor_in_other_mixture(saved)):
            return cursor
        self.identity.refuse_other_data(saved)
        return None

    def _refuse_useless_annealing(self, saved: Saved) -> None:
        before, given = saved.state["settings"], self.history.given
        for name in sorted(given.keys() & before.keys() & _BEFORE_ANNEALING):
            if given[name] != before[name]:
                raise UsageError(
                    f"--{name} has no effect under --schedule.name anneal, which falls from the checkpoint's own "
                    "learning rate to zero. Drop it."
                )
        if not any(group["lr"] for group in self.state.engine.optimizer.param_groups):
            raise UsageError(
                f"The learning rate of {saved.folder} has reached zero, so annealing would train nothing. Branch from "
                "an earlier checkpoint, or choose another --schedule.name."
            )

    def _gives_other_warmup(self, saved: Saved) -> bool:
        names = self.history.given.keys() & {"schedule.warmup_steps", "schedule.warmup_fraction"}
        return any(self.history.given[name] != saved.state["settings"][name] for name in names)

    def _say_changes(self, saved: Saved) -> None:
        now = {name: value for name, value in flat(self.state.settings).items() if name not in _UNREMARKABLE}
        if now["micro_batch_size"] == "auto":
            del now["micro_batch_size"], now["micro_batch_tokens"]
        changes = differences(as_stored(saved.state["settings"]), as_stored(now))
        if self.state.engine.optimizer_was_passed:  # Or the settings have told of it.
            changes += self.state.changed_groups(saved)
        if changes:
            log.info("Changed settings apply from step %d: %s.", self.position.step + 1, "; ".join(changes))
            planned, rate = saved.state["groups"]["now"][0].get("lr"), self.schedules.current()["train/lr"]
            if planned != rate:
                log.info("That step's learning rate was to be %.6g, and is %.6g.", planned, rate)

    def _refuse_change_after_the_end(self, saved: Saved) -> None:
        """The result would be that of the old settings."""
        experiment = (leaf for leaf in self.state.settings.leaves() if leaf.kind == "experiment")
        now = {leaf.name: leaf.value for leaf in experiment if not leaf.name.startswith(_BESIDE_TRAINING)}
        if "checkpoint.best" not in self.history.given:  # The recipe chose it among the metrics, which may change.
            del now["checkpoint.best"]
        if found := differences(as_stored(saved.state["settings"]), as_stored(now)):
            raise UsageError(
                f"{saved.folder} is the end of a run with other settings ({'; '.join(found)}), and no step is left for "
                "the new ones. Raise --max_steps, --epochs or --max_tokens to train on, or start a new run in another "
                "--output_dir."
            )


def _refuse_to_overwrite(folder: RunFolder) -> None:
    """For a folder that has no checkpoint."""
    if folder.model.exists():
        raise UsageError(
            f"{folder.path} holds a finished model and no checkpoint, so a run there would replace it. "
            f"Choose another --output_dir; to train that model further, add --model.name {folder.model}."
        )
    record, _ = find_record(folder.metrics)
    if "train/loss" in record:
        if folder.read("status", {}).get("state") == "finished":
            raise UsageError(
                f"{folder.path} holds the scores of a finished run and no checkpoint, so a run there would "
                "replace them. Choose another --output_dir."
            )
        log.warning("The last launch reached step %d without a checkpoint, so this one starts over.", record["step"])
