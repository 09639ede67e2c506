"""Answer bad steps that persist, by going back to a checkpoint or by failing."""

from pathlib import Path
from typing import NoReturn

from toolkit.checkpoint.contents import Saved
from toolkit.checkpoint.retention import way_back
from toolkit.checkpoint.store import read_manifest
from toolkit.console import log, plural
from toolkit.errors import TrainingError
from toolkit.runtime.recovery import Recovery


def roll_back(recovery: Recovery) -> bool:
    """Returns whether the run has rolled back, as opposed to taking spikes for the new level."""
    training, guard, step = recovery.training, recovery.training.guard, recovery.training.step
    spikes = guard.only_spikes and guard.in_trouble
    if spikes and (guard.is_shift(step) or not (recovery.folder and guard.config.rollbacks)):
        guard.accept_shift(step)
        return False
    recovery.collect()
    target = _way_back(recovery) if guard.config.rollbacks else None
    trouble = (
        f"{plural(guard.streak + guard.unusual, 'bad step')} in a row"
        if guard.in_trouble
        else "weights that are not finite"
    )
    if target is None and spikes:
        guard.accept_shift(step)
        return False
    if target is None or guard.exhausted or not (recovery.folder and recovery.saver and recovery.finder):
        after = f", after {plural(len(guard.rollbacks), 'rollback')}" if guard.rollbacks else ""
        intact = f"The last good checkpoint is {target}." if target else "There is no checkpoint to roll back to."
        raise TrainingError(
            f"Training stopped at step {step}, with {trouble}{after}. {intact} Look at the data of these steps "
            "(--skip_batches passes over them), or lower --optim.lr."
            + (
                f" To carry on with changed settings, add --output_dir {recovery.folder.path}."
                if target and recovery.folder
                else ""
            )
        )
    folder, rollback = recovery.folder, guard.decide_rollback(step, read_manifest(target).step)
    recovery.world.on_main(lambda: folder.write("rollbacks", guard.rollbacks))
    log.warning(
        "Step %d: %s. Rolling back to step %d, and skipping the batches %d-%d (rollback %d).",
        *(step, trouble, rollback["to"], rollback["first"], step, len(guard.rollbacks)),
    )
    recovery.saver.finish_uploads()
    recovery.finder.drop_abandoned(guard.rollbacks)
    recovery.load(Saved(target))
    recovery.saved_step = training.step
    training.logs.rewind(training.step)
    training.call("on_rollback", step)
    return True


def refuse_failed_end(recovery: Recovery, reason: str) -> NoReturn:
    first, step = recovery.training.guard.last_update + 1, recovery.training.step
    recovery.collect()
    raise TrainingError(
        f"No step from {first} to the last, {step}, went well; in the last, {reason}. So the run has no result. "
        f"Look at their data, and run it again with --skip_batches {first}-{step} or a lower --optim.lr"
        + (f", and --output_dir {recovery.folder.path}." if recovery.folder else ".")
    )


def _way_back(recovery: Recovery) -> Path | None:
    if recovery.finder is None:
        return None
    manifests, before = recovery.finder.manifests(), recovery.training.guard.needs_before(recovery.start)
    while target := way_back(manifests, before):
        if (problem := recovery.finder.problem(target.step)) is None:
            return recovery.finder.store.path(target.step)
        log.warning("%s is damaged (%s), so the rollback goes further.", target.name, problem)
        before = target.step
    return None
