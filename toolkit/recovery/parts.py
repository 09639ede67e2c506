"""Connect the parts that save a run and bring it back."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from toolkit.checkpoint.finder import Finder
from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.retention import CheckpointConfig
from toolkit.checkpoint.saver import Saver
from toolkit.core.guard import Guard
from toolkit.evaluation.best import Best
from toolkit.experiment.folder import RunFolder
from toolkit.files import Access
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.progress import Progress
from toolkit.recovery.resume import Resume
from toolkit.recovery.rollback import Rollback
from toolkit.recovery.state import RunState
from toolkit.recovery.weights import Weights


class Recovery(NamedTuple):
    checkpointer: Checkpointer
    resume: Resume
    rollback: Rollback
    weights: Weights


def connect_recovery(
    config: CheckpointConfig,
    folder: RunFolder | None,
    progress: Progress,
    state: RunState,
    guard: Guard,
    best: Best,
    access: Access,
    on_checkpoint: Callable[[Path], None],
) -> Recovery:
    """Without a run folder there is no saver and no finder, so nothing is saved and there is no way back."""
    layout, trained, identity = progress.engine.layout, progress.engine.trained, progress.identity
    saver = finder = None
    if folder:
        remote = Remote(config.upload, folder.store) if config.upload and layout.world.is_main else None
        saver = Saver(layout, trained, folder.store, remote, folder.metrics)
        finder = Finder(layout.world, folder.store, remote)
    checkpointer = Checkpointer(config, folder, saver, progress, state, guard, best, access, on_checkpoint)
    weights = Weights(config, layout.world, folder, finder, trained, identity, best)
    resume = Resume(config, layout.world, folder, finder, progress, state, guard, weights, checkpointer)
    rollback = Rollback(progress.engine, folder, finder, guard, state, progress, weights, checkpointer)
    return Recovery(checkpointer, resume, rollback, weights)
