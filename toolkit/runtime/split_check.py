"""Refuse a loss that would change with the way that a step is split over micro-batches and ranks."""

import math
import statistics
from typing import Any, NamedTuple

from toolkit.console import log
from toolkit.core.executor import Executor
from toolkit.core.task import FunctionTask
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loader.loader import Loader
from toolkit.runtime.dry_run import DryRun
from toolkit.runtime.loss_probe import LossProbe, ProbeFailed, agreed

ROWS = 8  # At most so many are tried together, and then as two halves.
_DRAWS, _SIGMAS = 8, 6  # A loss that draws random numbers is refused only for a gap far beyond its noise.
_TRIES = (1, 4, 16, 64)  # The calls at which a check that has told nothing so far is made.
_FP32, _HALF = (1e-4, 1e-6), (2e-2, 1e-2)  # What rounding may explain: a share of the loss, and a constant.
_BY_CLASS = (
    "The loss changes with the micro-batch size, since torch divides a mean with class weights by the sum of its "
    'targets\' weights. Give the Task a weight() that returns that sum, or use reduction="none" and then .mean(). To '
    "train on each micro-batch by itself, set couples_rows = True on the Task."
)


class _Comparison(NamedTuple):
    together: float
    apart: float
    tolerance: float

    @property
    def gap(self) -> float:
        return self.together - self.apart


class SplitCheck:
    """Every rank makes the same calls. A run remembers the splits that have passed, so no requeue is refused."""

    def __init__(self, executor: Executor, loader: Loader, code: str) -> None:
        self.executor, self.task, self.loader, self._code = executor, executor.task, loader, code
        self._passed: set[str] = set()
        self._calls = 0
        self._is_done = self.task.couples_rows is not None

    def run(self) -> None:
        """Before each step. After the first call it does nothing, unless the loss was 0 then."""
        self._calls += 1
        if self._is_done or self._calls not in _TRIES:
            return
        splitter = self.loader.splitter
        budget, rows = self.loader.budget, self.loader.rows_per_rank
        may_accumulate = budget.tokens or (budget.rows and (budget.rows < rows or self.task.prepares_steps))
        size = f"{budget.tokens} tokens" if budget.tokens else budget.rows
        split = fingerprint(size, rows, splitter.planner.ranks, type(self.task).__name__, self._code)
        if (splitter.has_peers or may_accumulate) and split not in self._passed:
            try:
                if not self._check():
                    return
            except ProbeFailed as error:  # A model of one fixed batch size, say, or a batch that a hook completes.
                log.warning("Whether the loss depends on the micro-batch size could not be checked (%s).", error)
            self._passed.add(split)
        self._is_done = True

    def _check(self) -> bool:
        """False where the loss was 0 and so told nothing, as GRPO's is while all rewards are equal."""
        engine = self.executor.engine
        if self.loader.length is None:
            self.loader.peek()  # An error in reading an iterable is the run's own, and must not be passed over.
        dry_run = agreed(engine.world, lambda: DryRun(self.executor, self.loader, sample=2 * ROWS))
        accumulates = dry_run.rows.per_rank > dry_run.micro_batch_size
        if not accumulates and engine.data_size == 1:
            return True
        with LossProbe(dry_run) as probe:
            halves = _Halves(probe)
            if not (found := halves.difference()):
                probe.perturb()
                found = halves.difference()
            problem = self._message(halves.rows, found, accumulates) if found else None
            # Where a class is rare, the rows that were tried may all have the same weight, and so show no difference.
            if engine.world.on_main(lambda: probe.met_class_weights) and (found or not self._has_own_weight()):
                problem = _BY_CLASS
            if problem and (accumulates or not halves.gathers()):
                raise UsageError(problem)
        return halves.has_loss

    def _has_own_weight(self) -> bool:
        return not getattr(self.task.weight, "__module__", "").startswith("toolkit.")

    def _message(self, rows: int, found: _Comparison, accumulates: bool) -> str:
        task = "a Task in place of the function" if isinstance(self.task, FunctionTask) else type(self.task).__name__
        ways = [f"drop {self.loader.budget.flag}"] if accumulates else []
        if self.loader.splitter.has_peers:
            ways.append("gather the other ranks' rows in the loss")
        return (
            f"The loss changes with the micro-batch size: {rows} rows give {found.together:.6g} together, and "
            f"{found.apart:.6g} as two micro-batches. If it is a mean over tokens or other parts of rows, give {task} "
            f"a weight() that counts them. If it couples rows, as a contrastive loss does, {' and '.join(ways)}; or "
            "set couples_rows = True on the Task, to train on each micro-batch by itself."
        )

    def state_dict(self) -> dict[str, Any]:
        return {"passed": sorted(self._passed)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._passed.update(state["passed"])


class _Halves:
    """The shortest rows and the longest, whose weights differ most."""

    def __init__(self, probe: LossProbe) -> None:
        self.probe, self.world = probe, probe.world
        groups = probe.groups_by_length()
        rows = min(ROWS, probe.dry_run.micro_batch_size)  # More might not fit. Two do, without gradients.
        rows_per_group = max(map(len, groups), default=1)
        half = min(len(groups) // 2, max(1, rows // (2 * rows_per_group)))
        self.first, self.second = groups[:half], groups[len(groups) - half :]
        self.has_loss = False
        self.rows = sum(map(len, self.first + self.second))

    def difference(self) -> _Comparison | None:
        """None where the halves give the loss of the whole."""
        if not self.first:
            return None
        first = self._compare(0)
        self.has_loss |= first.together != 0 or first.apart != 0
        if not math.isfinite(first.together) or abs(first.gap) <= first.tolerance:
            return None
        if not math.isfinite(first.apart):
            return first
        gaps = [first.gap, *(self._compare(draw).gap for draw in range(1, _DRAWS))]
        if not all(map(math.isfinite, gaps)):
            return None
        noise = statistics.stdev(gaps) / math.sqrt(_DRAWS)
        return first if abs(statistics.fmean(gaps)) > max(first.tolerance, _SIGMAS * noise) else None

    def gathers(self) -> bool:
        """Whether the main process's loss depends on the other ranks' rows."""
        own_rows = self.first if self.probe.engine.data_rank == 0 else self.second
        alike, unlike = self.probe.loss(self.first, 0), self.probe.loss(own_rows, 0)
        return self.world.on_main(lambda: abs(alike.value - unlike.value) > 1e-7 * abs(alike.value))

    def _compare(self, draw: int) -> _Comparison:
        whole, *halves = (self.probe.loss(each, draw) for each in (self.first + self.second, self.first, self.second))
        total_weight = sum(half.weight for half in halves)
        apart = sum(half.value * half.weight for half in halves) / total_weight if total_weight else whole.value
        share, constant = _HALF if self.probe.met_half_precision else _FP32
        largest = max([abs(whole.value), *(abs(half.value) for half in halves if math.isfinite(half.value))])
        return self.world.on_main(lambda: _Comparison(whole.value, apart, share * largest + constant))
