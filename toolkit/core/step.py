"""One training step: take the rows, split them, run forward and backward, and judge whether to update."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from toolkit import seeds
from toolkit.core import nonfinite
from toolkit.core.casts import keeping_casts
from toolkit.core.context import StepContext
from toolkit.core.executor import Executor
from toolkit.core.guard import Guard
from toolkit.loader.loader import Loader
from toolkit.loader.rows import MicroBatch, Share
from toolkit.metrics import Metric
from toolkit.metrics.recorder import Recorder


@dataclass(frozen=True)
class Step:
    """What one step did. The same on every rank."""

    number: int
    loss: float
    grad_norm: float
    updated: bool
    reason: str = ""
    """Why the step was not applied."""
    kind: str = "updated"
    """updated, or that reason for programs: barred (by --skip_batches or a rollback), empty (of targets), overflow (in
    fp16), spike or nonfinite."""


class Measured(NamedTuple):
    """What the log takes from a step, beside the `Step`."""

    recorder: Recorder
    rates: dict[str, float]
    tokens: int
    seconds: float


class BatchHooks(Protocol):
    @property
    def between_passes(self) -> Sequence[object]: ...

    def start_batch(self, micro_batch: MicroBatch) -> Any: ...

    def end_batch(self, batch: Any, loss: Tensor) -> None: ...


class TrainStep:
    def __init__(
        self, executor: Executor, loader: Loader, guard: Guard, metrics: Sequence[Metric], hooks: BatchHooks
    ) -> None:
        self.executor, self.engine, self.task, self.clock = executor, executor.engine, executor.task, executor.clock
        self.loader, self.guard, self.metrics, self.hooks = loader, guard, metrics, hooks
        self.seed = loader.options.seed
        self._rates: dict[str, float] = {}

    def take(self) -> tuple[Step, Measured]:
        """Consume the next batch. Every rank calls this, and gets the same `Step`."""
        began, recorder = time.perf_counter(), Recorder(self.metrics)
        self._rates = self.engine.scheduler.current()
        with self.clock("data"):
            share = self.loader.peek()
        if reason := self.guard.excludes(share.step):
            step, tokens = _not_run(share.step, reason, "barred"), 0
        else:
            step, tokens = self._train(share, recorder)

        blend = self.loader.blend
        self.loader.advance()
        if blend is not None and blend != self.loader.blend:  # Other data has another loss, which is no spike.
            self.guard.forget()
        return step, Measured(recorder, self._rates, tokens, time.perf_counter() - began)

    def _train(self, share: Share, recorder: Recorder) -> tuple[Step, int]:
        """Returns the step and its tokens."""
        engine, context = self.engine, StepContext(self.engine, share.step, self.seed, training=True)
        with self.clock("data"):
            splitter = self.loader.splitter
            micro_batches = self.executor.micro_batches(context, share, splitter, recorder, self.hooks.start_batch)
            weight, tokens = self._count(micro_batches)
        with self.clock("waiting"):  # For the rank whose rows come last.
            total_weight = engine.sum(engine.tensor(weight)).clamp(min=1e-30)

        losses = []
        with keeping_casts(engine, self.task, self.hooks.between_passes, len(micro_batches)):
            for micro_batch, loss in self.executor.forward_backward(context, micro_batches, total_weight, recorder):
                if micro_batch.weight:
                    losses.append((micro_batch, loss))
                    self.hooks.end_batch(micro_batch.batch, loss)

        seeds.reseed(seeds.derive(self.seed, share.step, "update"), engine.device)  # For hooks and optimizers.
        with self.clock("optimizer"):
            stats = engine.finalize_gradients(weight, tokens)
            if not stats.weight:
                engine.discard()
                return _not_run(share.step, "it has no targets", "empty"), 0
            engine.scheduler.count(stats.tokens)
            self._rates = engine.scheduler.current()
            verdict = self.guard.judge(share.step, stats)
            reason = verdict.reason
            if verdict.kind == "nonfinite":
                reason += f" ({nonfinite.locate(engine, losses, share.indices)})"
            if verdict.should_update:
                engine.update(stats)
            else:
                engine.skip(stats)
        return Step(share.step, stats.loss, stats.grad_norm, verdict.should_update, reason, verdict.kind), stats.tokens

    def _count(self, micro_batches: list[MicroBatch]) -> tuple[float, float]:
        """This rank's part of the step's weight and tokens."""
        if not self.engine.counts_rows:
            return 0.0, 0.0
        weight = sum(each.weight for each in micro_batches)
        return weight, sum(self.task.tokens(each.batch) for each in micro_batches if each.weight)


def _not_run(number: int, reason: str, kind: str) -> Step:
    return Step(number, math.nan, math.nan, False, reason, kind)
