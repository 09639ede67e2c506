"""Connect the parts that save a run and bring it back."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from toolkit.access import Access
from toolkit.checkpoint.config import CheckpointConfig
from toolkit.checkpoint.finder import Finder
from toolkit.checkpoint.remote import Remote
from toolkit.checkpoint.saver import Saver
from toolkit.core.guard import Guard
from toolkit.evaluation.best import Best
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.stored import noted_returns, refuse_other_upload
from toolkit.recovery.checkpointer import Checkpointer
from toolkit.recovery.position import RunPosition
from toolkit.recovery.resume import Resume
from toolkit.recovery.rollback import Rollback
from toolkit.recovery.trainer_state import TrainerState
from toolkit.recovery.weights import Weights


class Recovery(NamedTuple):
    checkpointer: Checkpointer
    resume: Resume
    rollback: Rollback
    weights: Weights


def connect_recovery(
    config: CheckpointConfig,
    folder: RunFolder | None,
    state: TrainerState,
    position: RunPosition,
    guard: Guard,
    best: Best,
    access: Access,
    on_checkpoint: Callable[[Path], None],
) -> Recovery:
    """Without a run folder there is no saver and no finder, so nothing is saved and there is no way back."""
    engine = state.engine
    layout, trained = engine.layout, engine.trained
    saver = finder = None
    if folder:

        def returns() -> list[int]:
            return max(guard.returns, noted_returns(folder), key=len)

        remote = Remote(config.upload, folder.store, returns) if config.upload and layout.world.is_main else None
        if remote and (unchecked := state.history.stored.unchecked_upload):
            remote.channel.failed(unchecked.cause)
            remote.refuse_other_run = partial(refuse_other_upload, state.history.stored, remote.url, unchecked.record)
        saver = Saver(layout, trained, folder.store, remote, folder.metrics)
        finder = Finder(layout.world, folder.store, remote, returns)
    private_to = access if state.loader.length is None else None  # The state of a stream holds rows.
    checkpointer = Checkpointer(config, saver, state, position, guard, best, private_to, on_checkpoint)
    weights = Weights(config, layout.world, folder, finder, trained, state.identity, best)
    resume = Resume(config, layout.world, folder, finder, state, position, guard, weights, checkpointer)
    rollback = Rollback(engine, folder, finder, guard, position, state, weights, checkpointer)
    return Recovery(checkpointer, resume, rollback, weights)
