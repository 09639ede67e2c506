"""How fast the run is, where its time goes, and which rank holds it up."""

import gc
import socket
import statistics
from bisect import bisect_left
from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from toolkit.console import log
from toolkit.core.hook import Hook
from toolkit.core.step import Step
from toolkit.core.task import count_rows
from toolkit.core.trainer import Trainer
from toolkit.distributed.device import matrix_speed, peak_memory, peak_speed
from toolkit.errors import UsageError
from toolkit.model_info import whole_model
from toolkit.models.flops import flops_per_token

SLOWER, PERSISTENT = 1.5, 3  # A rank is named once it has taken this much longer than the others, for this many logs.
_OF_A_STEP = ("data", "forward", "backward", "optimizer")
_PHASES = (*_OF_A_STEP, "evaluation", "saving")


class _Figures(NamedTuple):
    """One rank's, since the last log."""

    seconds: dict[str, float]
    alone: float
    """The seconds of work that waits for no other rank."""
    product: float
    """The time of a matrix product, where that is needed to tell."""
    peak_memory: int
    rows: int
    tokens: int
    host: str


class Speed(Hook):
    """Logs TFLOP/s and utilisation per device, the seconds in each phase since the last log, and peak memory."""

    def on_run_start(self, trainer: Trainer) -> None:
        self.peak, source = peak_speed(trainer.engine.device, trainer.engine.dtype)
        log.info("MFU is relative to %.3g TFLOP/s per device, from %s.", self.peak / 1e12, source)
        trainer.clock.waits = True
        self._seconds, self._rows, self._tokens = dict(trainer.clock.seconds), 0, 0
        self._slow: Counter[int] = Counter()

    def on_batch_end(self, trainer: Trainer, batch: Any, loss: Tensor) -> None:
        self._tokens += trainer.task.tokens(batch)
        with suppress(UsageError):  # Only the FLOPs of attention need the rows.
            self._rows += count_rows(batch)

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        speed = metrics["speed/tokens_per_second"]
        metrics |= trainer.world.combine(self._figures(trainer), partial(self._over_all_ranks, trainer.model, speed))

    def _over_all_ranks(self, model: nn.Module, tokens_per_second: float, ranks: list[_Figures]) -> dict[str, float]:
        """On the main process."""
        rows = sum(rank.rows for rank in ranks)
        row_length = sum(rank.tokens for rank in ranks) / rows if rows else 0
        flops = flops_per_token(whole_model(model), row_length) * tokens_per_second / len(ranks)
        metrics = {"speed/tflops": flops / 1e12, "speed/mfu": flops / self.peak}
        for phase in _PHASES:
            metrics[f"speed/{phase}_seconds"] = statistics.fmean(rank.seconds[phase] for rank in ranks)
        metrics["memory/peak_gb"] = max(rank.peak_memory for rank in ranks) / 1e9
        if len(ranks) > 1:
            self._name_slow_ranks(ranks, sum(metrics[f"speed/{phase}_seconds"] for phase in _OF_A_STEP))
        return metrics

    def _figures(self, trainer: Trainer) -> _Figures:
        engine, before, self._seconds = trainer.engine, self._seconds, dict(trainer.clock.seconds)
        seconds = {phase: self._seconds.get(phase, 0.0) - before.get(phase, 0.0) for phase in _PHASES}
        # A backward pass waits for the other ranks, so it says nothing of this one. Where the work is split, the
        # forward pass waits too, and a matrix product stands in for it.
        if engine.splits_weights or engine.context.size > 1:
            alone, product = seconds["data"], 1 / matrix_speed(engine.device, engine.dtype, repeats=1)
        else:
            alone, product = seconds["data"] + seconds["forward"], 0.0
        peak, host = peak_memory(engine.device), socket.gethostname()
        return _Figures(seconds, alone, product, peak, self._rows, self._tokens, host)

    def _name_slow_ranks(self, ranks: list[_Figures], step_seconds: float) -> None:
        alone, products = sorted(rank.alone for rank in ranks), sorted(rank.product for rank in ranks)
        for number, rank in enumerate(ranks):
            usual, usual_product = _median_without(rank.alone, alone), _median_without(rank.product, products)
            lags = rank.alone > max(SLOWER * usual, usual + 0.1 * step_seconds)
            self._slow[number] = self._slow[number] + 1 if lags or rank.product > SLOWER * usual_product else 0
            if self._slow[number] == PERSISTENT:
                log.warning(
                    "Rank %d on %s has been much slower than the others for %d logs.", number, rank.host, PERSISTENT
                )


def _median_without(own: float, ordered: list[float]) -> float:
    """That of the others, in a sorted list which has `own` in it."""
    left_out, others = bisect_left(ordered, own), len(ordered) - 1
    middle = ((others - 1) // 2, others // 2)
    return statistics.fmean(ordered[place if place < left_out else place + 1] for place in middle)


class CollectGarbage(Hook):
    """All ranks collect garbage and empty the device's cache at the same steps, instead of each stalling the rest."""

    def __init__(self, every: int) -> None:
        self.every, self._was_on = every, False

    def on_step_start(self, trainer: Trainer) -> None:
        self._was_on |= gc.isenabled()
        gc.disable()

    def on_update(self, trainer: Trainer, step: Step) -> None:
        if step.number % self.every == 0:
            gc.collect()
            if trainer.engine.device.type != "cpu":
                torch.get_device_module(trainer.engine.device).empty_cache()

    on_skip = on_update

    def on_leave(self, trainer: Trainer, error: Exception | None) -> None:
        if self._was_on:
            gc.enable()
