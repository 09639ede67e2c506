"""The peak memory of earlier trials of the longest rows, kept in the token cache."""

import math
from contextlib import suppress
from pathlib import Path

from toolkit.checksums import checked_fields, with_checksum
from toolkit.core.executor import Executor
from toolkit.experiment.record import library_versions
from toolkit.files import fingerprint, write_atomically
from toolkit.loader.loader import Loader


def trial_digest(executor: Executor, loader: Loader, *more: object) -> str:
    """Of all that decides a trial's memory. `more` has what these two do not know."""
    engine, task = executor.engine, executor.task
    modules = [*engine.trained.modules, *engine.frozen.values()]
    weights = [(each.shape, each.dtype, each.requires_grad) for module in modules for each in module.parameters()]
    configs = [getattr(module, "config", None) for module in modules]
    attention = [getattr(config, "_attn_implementation", None) for config in configs]
    arguments = {name: own for name, own in engine.optimizer.defaults.items() if name != "lr"}
    model, optimizer = (modules, configs, attention, weights), (type(engine.optimizer), arguments)
    work = type(task), task.scoring, getattr(task, "config", None)
    rows = loader.info.identity, loader.budget, loader.rows_per_rank
    layout = engine.layout.describe(), engine.layout.precision, engine.recomputes
    return fingerprint(repr((model, optimizer, work, rows, layout, more, library_versions())))


def noted_peak(note: Path) -> float:
    with suppress(OSError):
        if fields := checked_fields(note.read_bytes()):
            return fields["peak"]
    return math.inf


def note_peak(note: Path, peak: int) -> None:
    with suppress(OSError):  # The next launch then makes the trial again.
        note.parent.mkdir(exist_ok=True)
        write_atomically(note, with_checksum({"peak": peak}))
