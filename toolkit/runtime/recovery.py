"""A run's state: saving it, and resuming from it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch

from toolkit.checkpoint.contents import Saved, hyperparameters
from toolkit.checkpoint.finder import Finder, chosen
from toolkit.checkpoint.retention import surplus
from toolkit.checkpoint.saver import Retain, Saver, through_hook
from toolkit.checkpoint.store import Manifest, read_manifest
from toolkit.console import log, plural
from toolkit.core.hook import by_name
from toolkit.core.training import Training
from toolkit.errors import TrainingError, UsageError
from toolkit.files import make_folder
from toolkit.model_info import model_info
from toolkit.runtime import changes
from toolkit.runtime.folder import RunFolder
from toolkit.runtime.history import History
from toolkit.runtime.records import find_record
from toolkit.settings import flat


class Recovery:
    """Every rank makes the same calls. Without a run folder nothing is saved, and there is no way back."""

    def __init__(self, training: Training) -> None:
        self.training, self.engine, self.folder = training, training.engine, training.folder
        self.config, self.world = training.config.checkpoint, training.world
        self.saver = Saver(self.engine, self.folder, self.config) if self.folder else None
        self.finder = Finder(self.world, self.folder, self.saver.remote) if self.folder and self.saver else None
        self.start = 0
        """The step that this folder's run began after: 0, unless it is a branch."""
        self.saved_step: int | None = None
        self.history = History(training.stored)
        self.decisions: dict[str, Any] = {}
        self.restored = False
        self._pending: tuple[int, dict[str, Any]] | None = None
        self._saved_best: dict[str, Any] = {}
        self._first_groups = hyperparameters(self.engine.optimizer)
        self._identity: dict[str, Any] = {}
        self.meaning = self.world.on_main(lambda: model_info(training.model).meaning)
        if not self.folder and self.config.upload:
            raise UsageError("--checkpoint.upload needs --output_dir, where checkpoints are written first.")
        if not self.folder and self.config.ends_with_best:
            raise UsageError("Ending with the best weights needs --output_dir. Give one, or --checkpoint.export last.")

    def _parts(self) -> dict[str, Any]:
        training = self.training
        parts = {"schedules": training.schedules, "tally": training.tally, "guard": training.guard}
        parts |= {"best": training.best, "task": training.task, "scaler": self.engine.accelerator.scaler}
        parts |= {f"hooks/{name}": hook for name, hook in by_name(training.hooks).items()}
        return {name: part for name, part in parts.items() if part is not None}

    def identity(self) -> dict[str, Any]:
        """What a resume must find unchanged. The main process speaks for all: it alone may have loaded the weights."""
        training, kind = self.training, type(self.engine.optimizer)
        package = kind.__module__.partition(".")[0] if kind.__name__ in vars(torch.optim) else None
        self._identity = self._identity or self.world.on_main(
            lambda: {
                "model": changes.model_identity(training.model, training.task),
                "optimizer": {"class": kind.__name__, "from": package, "groups": len(self._first_groups)},
                "data": changes.data_identity(training.feed, training.config.seed, training.config.shuffle),
            }
        )
        return self._identity

    def _state(self) -> dict[str, Any]:
        return {
            "step": self.training.step,
            "start": self.start,
            "cursor": self.training.feed.cursor,
            "identity": self.identity(),
            "meaning": self.meaning,
            "settings": flat(self.training.config),
            "record": asdict(self.history.record),
            "decisions": self.decisions,
            "groups": {"first": self._first_groups, "now": hyperparameters(self.engine.optimizer)},
            "parts": {name: part.state_dict() for name, part in self._parts().items()},
        }

    # Saving

    def save(self, anchor: bool = False, last: bool = False) -> None:
        """Save this step. `last` is for the end of a launch: it waits, and fails if the save does."""
        training, config, step = self.training, self.config, self.training.step
        if self.saver is None:
            return
        self.collect()
        self.engine.use_evaluation_weights()
        manifest = Manifest(
            step,
            anchor=anchor or training.finished,
            milestone=bool(step and config.milestones and step % config.milestones == 0),
            best_step=training.best.step if config.best else None,
            rollbacks=len(training.guard.rollbacks),
        )
        # The start's checkpoint is not worth keeping a copy's memory for.
        self.saver.start(manifest, self._state(), self._retain(), wait=last or step == self.start)
        self.saved_step, self._pending = step, (step, training.best.state_dict())
        training.control.saved()
        if last or not config.background:
            self.collect(must_succeed=last)

    def _retain(self) -> Retain:
        guard = self.training.guard
        needs = guard.needs_before(self.start) if guard.config.rollbacks and not self.training.finished else None
        return partial(surplus, config=self.config, guard_needs=needs, start=self.start)

    def collect(self, must_succeed: bool = False) -> None:
        """Wait for the save under way, and tell the hooks of it."""
        best, pending, self._pending = self.training.best, self._pending, None
        path = self.saver.collect(must_succeed) if self.saver else None
        if path and pending:
            self._saved_best = pending[1]
        elif pending and self.config.best and best.step == pending[0]:
            best.load_state_dict(self._saved_best)  # Or the best checkpoint there is would be pruned for a lost one.
        if path and (self.config.at_start or path.name != Manifest(self.start).name):
            self.training.call("on_checkpoint", path)

    def begin(self) -> None:
        """Record the launch, give a new run its way back to the start, and send on what was not yet uploaded."""
        training, folder = self.training, self.folder
        if folder:
            self.history.enter(training.step, training.config, trains=not training.finished)
            self.world.on_main(lambda: self._record(folder))
        if self.saver and self.saved_step is None and (self.config.at_start or self.training.config.guard.rollbacks):
            self.save(anchor=True)
        elif self.saver:
            self.saver.upload(self._retain())

    def _record(self, folder: RunFolder) -> None:
        training, remote = self.training, self.saver.remote if self.saver else None
        self.history.write(folder, training.config, trains=not training.finished)
        if not training.finished:  # For scoring the export when the checkpoints are gone.
            folder.write("decisions", self.decisions)
            folder.write("meaning", self.meaning)
        if not training.feed.length:  # The state of a stream holds rows.
            for root in filter(None, [folder.store.root, remote.local_root if remote else None]):
                make_folder(root, training.access)

    @property
    def saving(self) -> bool:
        return bool(self.saver and self.saver.busy)

    def drain(self) -> None:
        if self.saver:
            self.saver.drain()

    def end(self) -> None:
        if self.saver and (error := self.saver.finish_uploads()):
            raise TrainingError(f"The checkpoints are safe on this disk, but not uploaded: {error} Run again to retry.")

    # Resuming

    def resume(self) -> None:
        """Go on from the folder's newest checkpoint, or else from the chosen one. The folder must be claimed."""
        training, folder, finder = self.training, self.folder, self.finder
        newest = None
        if folder and finder:
            steps = [manifest.step for manifest in finder.manifests()]
            if self.restored and max(steps, default=0) <= training.step:
                return
            self.world.on_main(lambda: finder.remote.check() if finder.remote else None)
            self.world.on_main(folder.store.clear_drafts)
            training.guard.rollbacks = self.world.on_main(lambda: folder.read("rollbacks", []))
            finder.drop_abandoned(training.guard.rollbacks)
            newest = finder.newest()
        if newest and finder:
            self._continue(Saved(newest))
            finder.set_damaged_aside()
        elif not self.restored:
            self._refuse_to_overwrite()
            if self.config.resume:
                self._branch(Saved(chosen(self.world, self.config.resume)))
            else:
                self.decide(None)
        self.restored = True

    def decide(self, saved: Saved | None) -> None:
        """Check what was decided for the data against what was for the checkpoint's weights, and keep both."""
        self.decisions, origin = saved.state["decisions"] if saved else {}, self.training.origin
        if origin:
            other_data = bool(saved and changes.differences(saved.state["identity"]["data"], self.identity()["data"]))
            self.decisions = origin.decide(self.decisions, other_data)
        self.decisions = self.decisions | model_info(self.training.model).decisions

    def _refuse_to_overwrite(self) -> None:
        if not self.folder:
            return
        if self.folder.model.exists():
            raise UsageError(
                f"{self.folder.path} holds a finished model and no checkpoint, so a run there would replace it. "
                f"Choose another --output_dir; to train that model further, add --model.name {self.folder.model}."
            )
        if (record := find_record(self.folder.metrics)[0]) and "train/loss" in record:
            if self.folder.read("status", {}).get("state") == "finished":
                raise UsageError(
                    f"{self.folder.path} holds the scores of a finished run and no checkpoint, so a run there would "
                    "replace them. Choose another --output_dir."
                )
            log.warning(
                "The last launch reached step %d without a checkpoint, so this one starts over.", record["step"]
            )

    def _continue(self, saved: Saved) -> None:
        if self.folder:
            self.history.continue_from(saved.state["record"], self.folder)
        asked, origin = self.config.resume, self.history.record.origin[0]
        if asked and asked != origin and Path(asked).resolve() != saved.folder.resolve():
            raise UsageError(
                f"{saved.folder.parent.parent} already holds a run, which --checkpoint.resume would overwrite. "
                "Branch into a new --output_dir, or drop that flag to go on with the run."
            )
        if self._restore(saved, restart=False):  # New data is a new start: no rollback may go back across it.
            self.start, self.saved_step = self.training.step, None
        else:
            self.start, self.saved_step = saved.state["start"], self.training.step

    def _branch(self, saved: Saved) -> None:
        if self.config.weights_only:
            changes.refuse_other_weights(saved, self.training.model, self.meaning)
            self.decide(saved)
            saved.load_weights(self.training.model)
            log.info("Starting from the weights of %s.", saved.folder)
            return
        if read_manifest(saved.folder).weights_only:
            raise UsageError(f"{saved.folder} holds only weights. Start from them with --checkpoint.weights_only.")
        self._restore(saved, restart=self.config.restart_data, branches=True)
        self.start = self.training.step

    def _restore(self, saved: Saved, restart: bool, branches: bool = False) -> bool:
        training, state, settings = self.training, saved.state, flat(self.training.config)
        warmup, other_data = training.schedules.warmup, self.load(saved, restart, branches)
        changes.refuse_passed_length(saved, training.plan, training.feed.cursor)
        self.decide(saved)
        changed = changes.changed_settings(state["settings"], settings)
        if training.passed_optimizer:
            for first, index in zip(state["groups"]["first"], self._groups_in(saved), strict=True):
                found = changes.differences(first, self._first_groups[index])
                changed += [f"optimizer group {index}: {difference}" for difference in found]
        if training.finished:
            changes.refuse_change_after_the_end(saved, training.config, training.stored.command.given)
            return other_data
        if self._warmup_is_changed(saved) and warmup != training.schedules.warmup:
            raise UsageError(
                f"The warm-up of {saved.folder} was settled at {plural(training.schedules.warmup, 'update')}. Drop the "
                "--schedule.warmup flags, or start from its weights alone with --checkpoint.weights_only."
            )
        if not training.feed.length:
            training.feed.peek()  # An iterable shows only now whether it has the same rows.
        log.info("Resuming from %s%s.", saved.folder, ", with the data from its start" * (restart or other_data))
        if changed:
            rates = state["groups"]["now"][0].get("lr"), self.engine.optimizer.param_groups[0].get("lr")
            log.info("Changed settings apply from step %d: %s.", training.step + 1, "; ".join(changed))
            if rates[0] != rates[1]:
                log.info("That step's learning rate was to be %.6g, and is %.6g.", *rates)
        if warmup > max(training.schedules.warmup, training.schedules.updates):  # As after a short trial run.
            log.warning("The warm-up stays at %s, as first resolved.", plural(training.schedules.warmup, "update"))
        return other_data

    def _warmup_is_changed(self, saved: Saved) -> bool:
        given = self.training.stored.command.given
        names = given.keys() & {"schedule.warmup_steps", "schedule.warmup_fraction"}
        return any(given[name] != saved.state["settings"][name] for name in names)

    def load(self, saved: Saved, restart: bool = False, branches: bool = False) -> bool:
        """Put everything back, once it is known to fit. Returns whether the data is other than it was."""
        training, engine, state = self.training, self.engine, saved.state
        changes.refuse_other_weights(saved, training.model, self.meaning)
        known, identity = self._groups_in(saved), self.identity()
        identity = identity | {"optimizer": identity["optimizer"] | {"groups": len(known)}}
        other_data = changes.refuse_other_run(saved, identity, self.config.restart_data)
        best = {} if branches else self._best_of(saved)  # A branch's best so far is in the other run's folder.

        def read(*_: Any) -> None:
            saved.load_weights(training.model)
            saved.load_optimizer(training.model, engine.optimizer)

        engine.discard()
        with through_hook(engine.accelerator, engine.accelerator.register_load_state_pre_hook, read):
            engine.accelerator.load_state(str(saved.folder))
        # Some optimizers keep state in their groups. What the user has changed since keeps its new value.
        for first, now, index in zip(state["groups"]["first"], state["groups"]["now"], known, strict=True):
            same = (key for key in now.keys() - {"betas"} if first.get(key) == self._first_groups[index].get(key))
            engine.optimizer.param_groups[index].update({key: now[key] for key in same})

        feed, fresh = training.feed, restart or other_data
        feed.seek(state["step"], feed.start if fresh else state["cursor"])
        training.schedules.total = training.plan.last_step(feed.step, feed.cursor) or 0
        states = state["parts"] | {"best": best}
        for name, part in self._parts().items():
            if name in states:
                part.load_state_dict(states[name])
        self._saved_best = training.best.state_dict()
        if fresh:
            training.guard.forget()
        return other_data

    def _groups_in(self, saved: Saved) -> list[int]:
        """The places of the optimizer's groups, but for one that holds only weights gained since the checkpoint."""
        model, groups = self.training.model, self.engine.optimizer.param_groups
        gained = {model.get_parameter(name) for name in saved.lacking(model)}
        return [index for index, group in enumerate(groups) if not (gained and gained.issuperset(group["params"]))]

    def _best_of(self, saved: Saved) -> dict[str, Any]:
        """A checkpoint's best score. If it measured something else than today's would, it is taken again."""
        best, state = self.training.best, saved.state["parts"]["best"]
        if not best.key or state["step"] is None or state["basis"] == best.basis:
            return state
        if not self.finder or self.finder.problem(state["step"]):
            if 0 < best.patience <= state["stale"]:  # The run has finished, and stays so.
                return state
            log.info(
                "The metric or its set has changed, and step %d was not kept: patience starts anew.", state["step"]
            )
            return {}
        self.engine.use_evaluation_weights()
        Saved(self.finder.store.path(state["step"])).load_weights(self.training.model)
        scores = self.training.evaluator.score([best.set])
        log.info(
            "The best weights, of step %d, were scored again: %s is %.4f.", state["step"], best.key, scores[best.key]
        )
        return best.rescored(state, scores)
