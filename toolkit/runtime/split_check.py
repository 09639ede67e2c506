"""Refuse a loss that would change with the way that a step is split over micro-batches and ranks."""

import copy
import math
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

import torch

from toolkit.console import log
from toolkit.core.runner import evaluating
from toolkit.core.task import FunctionTask
from toolkit.errors import UsageError
from toolkit.metrics.recorder import Recorder
from toolkit.runtime.dry_run import DryRun, Group

ROWS = 8  # At most so many are tried together, and then as two halves.
_DRAWS, _SIGMAS = 8, 6  # A loss that draws random numbers is refused only for a gap far beyond its noise.
_FP32, _HALF = (1e-3, 1e-5), (2e-2, 1e-2)  # What rounding may explain: a share of the loss, and a constant.


class _Loss(NamedTuple):
    value: float
    weight: float


class _Comparison(NamedTuple):
    together: float
    apart: float
    tolerance: float

    @property
    def gap(self) -> float:
        return self.together - self.apart


def check_split(dry_run: DryRun) -> None:
    """Every rank calls this. Nothing is changed."""
    accumulates = dry_run.rows_per_rank > dry_run.micro_batch_size
    if not accumulates and dry_run.engine.data_size == 1:
        return
    try:
        with _without_dropout(dry_run):
            probe = _Probe(dry_run)
            found = probe.difference()
            if found is None or (not accumulates and probe.gathers()):
                return
    except UsageError:
        raise
    except Exception as error:  # A model of one fixed batch size, say, or a batch that a hook completes.
        log.warning("Whether the loss depends on the split could not be checked (%s: %s).", type(error).__name__, error)
        return
    raise UsageError(_message(dry_run, probe.rows, found, accumulates))


@contextmanager
def _without_dropout(dry_run: DryRun) -> Iterator[None]:
    """Layers are in evaluation mode, which also leaves batch statistics out. The task still sees `model.training`."""
    modules = dry_run.engine.trained.modules
    buffers = [(buffer, buffer.clone()) for module in modules for buffer in module.buffers()]
    with dry_run.undone(), evaluating(*modules), torch.compiler.set_stance("force_eager"):
        dry_run.engine.model.training = True
        try:
            yield
        finally:
            for buffer, before in buffers:
                buffer.copy_(before)


class _Probe:
    def __init__(self, dry_run: DryRun) -> None:
        self.dry_run, self.task, self.world = dry_run, dry_run.task, dry_run.world
        self._task_state = copy.deepcopy(self.task.state_dict())
        groups = [group for group in dry_run.groups if self.task.weight(dry_run.collate([group]).batch)]
        groups = self.world.on_main(lambda: groups)
        rows_per_group = max(map(len, groups), default=1)
        rows = min(ROWS, dry_run.micro_batch_size)  # More might not fit. Two do, without gradients.
        half = min(len(groups) // 2, max(1, rows // (2 * rows_per_group)))
        self.first, self.second = groups[:half], groups[half : 2 * half]
        self.rows = sum(map(len, self.first + self.second))

    def difference(self) -> _Comparison | None:
        """None where the halves give the loss of the whole."""
        if not self.first:
            return None
        first = self._compare(0)
        if not math.isfinite(first.together) or abs(first.gap) <= first.tolerance:
            return None
        gaps = [first.gap, *(self._compare(draw).gap for draw in range(1, _DRAWS))]
        if not all(map(math.isfinite, gaps)):
            return None if math.isfinite(first.gap) else first
        noise = statistics.stdev(gaps) / math.sqrt(_DRAWS)
        return first if abs(statistics.fmean(gaps)) > max(first.tolerance, _SIGMAS * noise) else None

    def gathers(self) -> bool:
        """Whether the main process's loss depends on the other ranks' rows."""
        own_rows = self.first if self.dry_run.engine.data_rank == 0 else self.second
        alike, unlike = self._loss(self.first, 0), self._loss(own_rows, 0)
        return self.world.on_main(lambda: abs(alike.value - unlike.value) > 1e-7 * abs(alike.value))

    def _compare(self, draw: int) -> _Comparison:
        whole, *halves = (self._loss(groups, draw) for groups in (self.first + self.second, self.first, self.second))
        total_weight = sum(half.weight for half in halves)
        apart = sum(half.value * half.weight for half in halves) / total_weight if total_weight else whole.value
        share, constant = _FP32 if self.dry_run.engine.dtype == torch.float32 else _HALF
        largest = max(abs(loss.value) for loss in (whole, *halves) if math.isfinite(loss.value) or loss is whole)
        return self.world.on_main(lambda: _Comparison(whole.value, apart, share * largest + constant))

    def _loss(self, groups: Sequence[Group], draw: int) -> _Loss:
        """Without what the task records as `aux_loss`: a router's loss is that of each micro-batch by design."""
        dry_run, recorder = self.dry_run, Recorder()
        self.task.load_state_dict(copy.deepcopy(self._task_state))
        micro_batch = dry_run.collate(groups, step=draw)
        weight = float(self.task.weight(micro_batch.batch))
        loss = dry_run.executor.forward(dry_run.context, replace(micro_batch, weight=1.0), recorder, seed=draw)
        recorded = recorder.compute([recorder.on_host()])
        return _Loss(loss.item() - recorded.get("aux_loss", 0.0), weight)


def _message(dry_run: DryRun, rows: int, found: _Comparison, accumulates: bool) -> str:
    task = "a Task in place of the function" if isinstance(dry_run.task, FunctionTask) else type(dry_run.task).__name__
    ways = ["drop --micro_batch_size"] if accumulates else []
    if dry_run.engine.data_size > 1:
        ways.append("gather the other ranks' rows in the loss")
    return (
        f"The loss changes with the split of a step: {rows} rows give {found.together:.4g} together, and "
        f"{found.apart:.4g} as two micro-batches. If it is a mean over tokens or other parts of rows, give {task} a "
        f"weight() that counts them. If it couples rows, as a contrastive loss does, {' and '.join(ways)}; or set "
        "couples_rows = True on the Task, to train on each micro-batch by itself."
    )
