"""The run's counters, and what has been measured since the last log."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from toolkit.console import log, plural
from toolkit.core.hook import Step
from toolkit.distributed.layout import Layout
from toolkit.metrics import Metric
from toolkit.metrics.metric import ratio
from toolkit.metrics.recorder import Recorder
from toolkit.runtime.records import METRIC_GROUPS

_GROUPS = tuple(f"{group}/" for group in METRIC_GROUPS)


@dataclass
class Counters:
    tokens: int = 0
    skipped: int = 0
    overflows: int = 0
    loss_sum: float = 0.0
    """With `loss_steps`, of the steps applied since the last log."""
    loss_steps: int = 0


class Tally:
    def __init__(self, metrics: Sequence[Metric], layout: Layout) -> None:
        self.metrics, self.layout = [metric for metric in metrics if metric.in_training], layout
        self.counters, self.recorder = Counters(), Recorder(self.metrics)
        self._tokens, self._seconds = 0, 0.0
        self._last: dict[str, float] = {}

    def add(self, step: Step, used: dict[str, float], measured: Recorder, tokens: int, seconds: float) -> None:
        """Count a step. What a skipped one measured is dropped, or one NaN would spoil the averages around it."""
        counters = self.counters
        counters.tokens += tokens
        self._tokens, self._seconds = self._tokens + tokens, self._seconds + seconds
        if step.updated:
            counters.loss_sum += step.loss
            counters.loss_steps += 1
            self.recorder.absorb(measured.totals)
        elif step.kind == "overflow":
            counters.overflows += 1
        else:
            counters.skipped += 1
        self._last = {"step": step.number, "train/loss": step.loss, "train/loss_avg": math.nan, **used}
        self._last["train/grad_norm"] = step.grad_norm

    @property
    def speed(self) -> float:
        return self._tokens / self._seconds if self._seconds else 0.0

    def report(self) -> dict[str, float]:
        """The metrics of the last step. Every rank must call this."""
        counters = self.counters
        values = self.recorder.compute(self.layout.gather_data_ranks(self.recorder.on_host()))
        metrics = {
            **self._last,
            "train/loss_avg": ratio(counters.loss_sum, counters.loss_steps),
            "train/tokens": counters.tokens,
            "train/skipped": counters.skipped,
            **({"train/overflows": counters.overflows} if self.layout.accelerator.scaler else {}),
            "speed/tokens_per_second": min(self.layout.world.gather(self.speed)),
        }
        return metrics | {name if name.startswith(_GROUPS) else f"train/{name}": v for name, v in values.items()}

    def say_skips(self) -> None:
        if self.counters.skipped:
            log.warning("%s skipped in all; the run's log says why.", plural(self.counters.skipped, "step"))
        if self.counters.overflows:
            log.info("%s went to lowering the fp16 loss scale.", plural(self.counters.overflows, "step"))

    def restart(self) -> None:
        self.counters.loss_sum, self.counters.loss_steps = 0.0, 0
        self.recorder.totals.clear()
        self._tokens, self._seconds = 0, 0.0

    def state_dict(self) -> dict[str, Any]:
        """Every rank must call this. Totals are kept by rank, so that a resume adds in the same order."""
        return {"counters": asdict(self.counters), "totals": self.layout.gather_data_ranks(self.recorder.on_host())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.restart()
        self.counters = Counters(**state["counters"])
        for totals in state["totals"][self.layout.data_rank :: self.layout.data_ranks]:
            self.recorder.absorb(totals)
