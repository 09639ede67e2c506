"""The run's counters, and what has been measured since the last log."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from toolkit.console import log, plural
from toolkit.core.step import Measured, Step
from toolkit.distributed.mesh import Mesh
from toolkit.metric_keys import METRIC_GROUPS
from toolkit.metrics import Metric
from toolkit.metrics.metric import ratio
from toolkit.metrics.recorder import Key, Recorder, merged, stacked, unstacked

_GROUPS = tuple(f"{group}/" for group in METRIC_GROUPS)


@dataclass
class Counters:
    tokens: int = 0
    skipped: int = 0
    overflows: int = 0
    loss_sum: float = 0.0
    """With `loss_steps`, of the steps applied since the last log."""
    loss_steps: int = 0


class Meter:
    def __init__(self, metrics: Sequence[Metric], mesh: Mesh, scales_loss: bool) -> None:
        self.metrics = [metric for metric in metrics if metric.in_training]
        self.counters, self.recorder = Counters(), Recorder(self.metrics)
        self._mesh, self._scales_loss = mesh, scales_loss
        self._tokens, self._seconds = 0, 0.0
        self._last: dict[str, float] = {}

    def add(self, step: Step, measured: Measured) -> None:
        """Count a step. What a skipped one measured is dropped, or one NaN would spoil the averages around it."""
        counters = self.counters
        counters.tokens += measured.tokens
        self._tokens += measured.tokens
        self._seconds += measured.seconds
        if step.updated:
            counters.loss_sum += step.loss
            counters.loss_steps += 1
            self.recorder.absorb(measured.recorder.totals)
        elif step.kind == "overflow":
            counters.overflows += 1
        else:
            counters.skipped += 1
        self._last = {"step": step.number, "train/loss": step.loss, "train/loss_avg": math.nan, **measured.rates}
        self._last["train/grad_norm"] = step.grad_norm

    @property
    def speed(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def report(self) -> dict[str, float]:
        """The metrics of the last step. Every rank must call this."""
        counters, metrics = self.counters, dict(self._last)
        metrics["train/loss_avg"] = ratio(counters.loss_sum, counters.loss_steps)
        metrics |= self.spent()
        metrics["train/skipped"] = counters.skipped
        if self._scales_loss:
            metrics["train/overflows"] = counters.overflows
        speed, totals = self._mesh.combine_data_ranks((self.speed, self.recorder.on_host()), _slowest_and_merged)
        metrics["speed/tokens_per_second"] = speed
        return metrics | self._named(totals)

    def spent(self) -> dict[str, float]:
        """What the run has taken so far."""
        return {"train/tokens": self.counters.tokens}

    def _named(self, totals: dict[Key, Any]) -> dict[str, float]:
        values = self.recorder.compute(totals)
        return {name if name.startswith(_GROUPS) else f"train/{name}": value for name, value in values.items()}

    @contextmanager
    def apart(self) -> Iterator[dict[str, float]]:
        """What is recorded in the block is in the dictionary after it, and in no step's record. For every rank."""
        recorded: dict[str, float] = {}
        kept, self.recorder.totals = self.recorder.totals, {}
        try:
            yield recorded
            recorded |= self._named(self._mesh.combine_data_ranks(self.recorder.on_host(), merged))
        finally:
            self.recorder.totals = kept

    def say_skips(self) -> None:
        if self.counters.skipped:
            log.warning("%s skipped in all; the run's log says why.", plural(self.counters.skipped, "step"))
        if self.counters.overflows:
            log.info("%s overflowed in fp16, and only lowered the loss scale.", plural(self.counters.overflows, "step"))

    def restart(self) -> None:
        self.counters.loss_sum, self.counters.loss_steps = 0.0, 0
        self.recorder.totals.clear()
        self._tokens, self._seconds = 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. The main process gets each one's totals, so that a resume rounds alike."""
        totals = stacked(self._mesh.data_ranks_to_main(self.recorder.on_host()))
        return {"counters": asdict(self.counters), "totals": totals}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restart()
        self.counters = Counters(**state["counters"])
        for totals in unstacked(state["totals"], self._mesh.data_rank, self._mesh.data_size):
            self.recorder.absorb(totals)


def _slowest_and_merged(ranks: list[tuple[float, dict[Key, Any]]]) -> tuple[float, dict[Key, Any]]:
    return min(speed for speed, _ in ranks), merged(totals for _, totals in ranks)
