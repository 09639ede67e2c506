"""A launch that resumes fills its model from the checkpoint, so its first weights are neither read nor drawn."""

from functools import partial
from pathlib import Path

from torch import nn

from toolkit.checkpoint.contents import all_weights
from toolkit.checkpoint.finder import verify
from toolkit.checkpoint.saved import Saved
from toolkit.checkpoint.store import MANIFEST
from toolkit.core.config import TrainConfig
from toolkit.distributed import deferred
from toolkit.distributed.world import join
from toolkit.experiment.folder import RunFolder


def preload(model: nn.Module, config: TrainConfig, folder: RunFolder | None) -> Path | None:
    """Make the checkpoint that this launch will most likely resume the source of the model's deferred weights.

    Every rank must call it. Returns that checkpoint, if it is on this disk and has whole weights for this model. The
    resume itself still chooses a checkpoint, verifies all of it and loads all of it.
    """
    if config.eval.only or config.dry_run:
        return None
    world = join(config.parallel.timeout)
    path = world.on_main(lambda: _likely(config, folder) if deferred.sources(model) else None)
    if path is None:
        return None
    if verify(world, path, prefixes=("state", "weights")):
        return None
    saved = Saved(path)
    if saved.mismatch(model):
        return None
    stored = set(saved.weights.names())
    for name, weight in all_weights(model).items():
        if weight.is_meta and name in stored:
            deferred.defer(model, weight, partial(saved.weights.read, name))
    return path


def _likely(config: TrainConfig, folder: RunFolder | None) -> Path | None:
    """A run that takes only another's weights compares its first ones with those of its frozen modules."""
    if folder and (own := folder.store.folders()):
        return own[-1]
    if config.checkpoint.resume and not config.checkpoint.weights_only:
        path = Path(config.checkpoint.resume).expanduser()
        return path if (path / MANIFEST).exists() else None
    return None
