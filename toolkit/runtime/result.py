"""Give the model the weights that a run is scored with: its result, or else its newest."""

from pathlib import Path

from toolkit import migration
from toolkit.checkpoint.contents import Saved
from toolkit.checkpoint.finder import chosen
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log
from toolkit.errors import TrainingError, UsageError
from toolkit.runtime.changes import refuse_other_meaning, refuse_other_weights
from toolkit.runtime.folder import RunFolder
from toolkit.runtime.recovery import Recovery


def load_best(recovery: Recovery, chosen_now: bool) -> None:
    best, finder = recovery.training.best, recovery.finder
    if finder and best.step is not None and best.step != recovery.training.step:
        if problem := finder.problem(best.step):
            raise TrainingError(
                f"The best checkpoint, of step {best.step}, cannot be used: {problem}. "
                "Run again with --checkpoint.export last."
            )
        Saved(finder.store.path(best.step)).load_weights(recovery.training.model)
        score = "not finite" if best.score is None else f"{best.score:.4f}"
        why = f", the best by {best.key} ({score})" if chosen_now else ""  # Or another metric may have chosen them.
        log.info("Ending with the weights of step %d%s.", best.step, why)


def load_for_scoring(recovery: Recovery) -> int:
    """For a model that has not run; nothing is written. Returns the weights' step."""
    training, finder, resume = recovery.training, recovery.finder, recovery.config.resume
    if recovery.restored:
        return training.step
    path = None
    if finder and not (training.config.eval.only and resume):
        path = newest = finder.newest()
        step = training.world.on_main(lambda: _result_step(finder.folder, newest, recovery.config.ends_with_best))
        if step is not None and finder.problem(step):
            _load_export(recovery, finder.folder, step)
            return step
        if step is not None:
            path = finder.store.path(step)
        elif not newest and finder.folder.has_trained():
            raise UsageError(f"{finder.folder.path} has no checkpoint and no model left to score. Drop --output_dir.")
    path = path or (chosen(training.world, resume) if resume else None)
    if path is None:
        return 0
    refuse_other_weights(saved := Saved(path), training.model, recovery.meaning)
    recovery.decide(saved)
    saved.load_weights(training.model)
    log.info("Scoring the weights of %s.", path)
    return read_manifest(path).step


def _result_step(folder: RunFolder, newest: Path | None, ends_with_best: bool) -> int | None:
    """The step whose weights the folder's run ended with. None unless it has finished."""
    manifest = read_manifest(newest) if newest else None
    if folder.model.exists():
        note = migration.export_note(folder.read("exported"), folder.model)
        if note["step"] and (manifest is None or manifest.step == note["last step"]):
            return note["step"]
    if manifest and folder.read("status", {}).get("state") == "finished":
        return (manifest.best_step if ends_with_best else None) or manifest.step
    return None


def _load_export(recovery: Recovery, folder: RunFolder, step: int) -> None:
    training = recovery.training
    exports = [hook for hook in training.hooks if hasattr(hook, "load_export")]
    if not (exports and folder.model.exists()):
        raise UsageError(
            f"The run ended with the weights of step {step}, whose checkpoint is gone or damaged. "
            "To score another, name it with --checkpoint.resume."
        )
    refuse_other_meaning(folder.model, folder.read("meaning", {}), recovery.meaning)
    if training.origin:
        training.origin.decide(training.stored.decisions, other_data=True)
    exports[0].load_export(training.model, folder.model)
    log.info("Scoring the weights of %s.", folder.model)
