"""Give the model stored weights alone: those to start from, the best ones, or the ones to score."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, runtime_checkable

from torch import nn

from toolkit import migration
from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.finder import Finder, chosen
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log
from toolkit.distributed.world import World
from toolkit.errors import TrainingError, UsageError
from toolkit.evaluation.best import Best
from toolkit.experiment.folder import RunFolder
from toolkit.recovery.identity import Identity


@runtime_checkable
class LoadsExport(Protocol):
    """A hook that writes the run's `model/`, and so can read it."""

    def load_export(self, model: nn.Module, folder: Path) -> None: ...


@dataclass
class Weights:
    """Every rank makes the same calls."""

    config: CheckpointConfig
    world: World
    folder: RunFolder | None
    finder: Finder | None
    trained: Trained
    identity: Identity
    best: Best

    def _load(self, saved: Saved) -> None:
        saved.load_weights(self.trained.model)
        saved.load_extra(self.trained)

    def start_from(self, saved: Saved) -> None:
        self.identity.refuse_other_weights(saved)
        self.identity.adopt_decisions_of(saved, data_begins_after=0)
        saved.load_weights(self.trained.model)
        log.info("Starting from the weights of %s.", saved.folder)
        if not saved.extra_mismatch(self.trained):
            saved.load_extra(self.trained)
        elif self.trained.extra:
            log.info("The checkpoint has other extra modules, so the task's keep their first weights.")

    # The best weights

    def forget_best(self) -> None:
        self.best.load_state_dict({})

    def refresh_best(self, loaded_step: int) -> None:
        """After loading a checkpoint. If its best score measured something else than today's, it is taken again."""
        best, step = self.best, self.best.step
        if step is None or not best.is_outdated:
            return
        if self.finder and not self.finder.fetch_and_verify(step):
            self._load(Saved(self.finder.store.path(step)))
            scores = best.trial_scores(step)
            self._load(Saved(self.finder.store.path(loaded_step)))
            best.rescore(scores)
            log.info(
                "The best weights, of step %d, were scored again: %s is %.4f.", step, best.key, best.score_in(scores)
            )
        elif not best.out_of_patience:  # Or the run has finished, and stays so.
            log.info("The metric or its set has changed, and step %d was not kept: patience starts anew.", step)
            self.forget_best()

    def end_with_best(self, chosen_now: bool) -> None:
        best = self.best
        if not self.finder or best.step is None:
            return
        if problem := self.finder.fetch_and_verify(best.step):
            raise TrainingError(
                f"The best checkpoint, of step {best.step}, cannot be used: {problem}. "
                "Run again with --checkpoint.export last."
            )
        self._load(Saved(self.finder.store.path(best.step)))
        score = "not finite" if best.score is None else f"{best.score:.4f}"
        why = f", the best by {best.key} ({score})" if chosen_now else ""  # Or another metric may have chosen them.
        log.info("Ending with the weights of step %d%s.", best.step, why)

    # The weights to score, for a model that has not been trained in this process

    def load_for_scoring(self, prefer_chosen: bool, hooks: Sequence[object]) -> int:
        """The folder's result, or else its newest checkpoint, or else the chosen one. Returns the weights' step."""
        folder, finder, path = self.folder, self.finder, None
        if folder and finder and not (prefer_chosen and self.config.resume):
            path = finder.newest()
            step = self.world.on_main(lambda: _result_step(folder, path, self.config.ends_with_best))
            if step is not None and finder.fetch_and_verify(step):
                self._load_export(folder, step, hooks)
                return step
            if step is not None:
                path = finder.store.path(step)
            elif path is None and folder.has_trained():
                raise UsageError(f"{folder.path} has no checkpoint and no model left to score. Drop --output_dir.")
        if path is None and self.config.resume:
            path = chosen(self.world, self.config.resume)
        if path is None:
            return 0
        saved = Saved(path)
        self.identity.refuse_other_weights(saved)
        if self.trained.extra:
            self.identity.refuse_other_extra_modules(saved)
        self.identity.adopt_decisions_of(saved)
        self._load(saved)
        log.info("Scoring the weights of %s.", path)
        return saved.manifest.step

    def _load_export(self, folder: RunFolder, step: int, hooks: Sequence[object]) -> None:
        export = next((hook for hook in hooks if isinstance(hook, LoadsExport)), None)
        if export is None or not folder.model.exists() or self.trained.extra:  # An export has no extra modules.
            raise UsageError(
                f"The run ended with the weights of step {step}, whose checkpoint is gone or damaged. "
                "To score another, name it with --checkpoint.resume."
            )
        self.identity.refuse_other_meaning(folder.model, folder.read("meaning", {}))
        self.identity.decide(self.identity.decisions, other_data=True)
        export.load_export(self.trained.model, folder.model)
        log.info("Scoring the weights of %s.", folder.model)


def _result_step(folder: RunFolder, newest: Path | None, ends_with_best: bool) -> int | None:
    """The step whose weights the folder's run ended with. None unless it has finished."""
    manifest = read_manifest(newest) if newest else None
    if folder.model.exists():
        note = migration.export_note(folder.read("exported"), folder.model)
        if note["step"] and (manifest is None or manifest.step == note["last step"]):
            return note["step"]
    if manifest is None or folder.read("status", {}).get("state") != "finished":
        return None
    return manifest.best_step if ends_with_best and manifest.best_step else manifest.step
