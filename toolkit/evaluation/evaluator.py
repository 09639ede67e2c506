"""Score named data sets: every row once, in flat memory, without disturbing training."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, Protocol

from toolkit import liveness, seeds
from toolkit.console import progress_bar
from toolkit.core.config import EvalConfig, is_multiple
from toolkit.core.context import StepContext
from toolkit.core.executor import Executor
from toolkit.core.runner import evaluating
from toolkit.errors import UsageError
from toolkit.evaluation.benchmark import Benchmark
from toolkit.evaluation.set_metric import SetMetric
from toolkit.files import fingerprint
from toolkit.loader.data import data_info, indexed_length
from toolkit.loader.digests import rows_digest, sample_digest
from toolkit.loader.iterables import rewind, snapshot
from toolkit.loader.loader import Loader, LoaderOptions
from toolkit.loader.opening import Batching
from toolkit.loader.plan import Plan
from toolkit.loader.planner import Budget
from toolkit.metric_keys import is_test
from toolkit.metrics import Metric
from toolkit.metrics.recorder import Recorder, merged

_STEPS_FOR_WORKERS = 32  # Starting workers costs more than a set that is smaller.


class EvaluationHooks(Protocol):
    @property
    def evaluate(self) -> bool:
        """Whether any has work to do in an evaluation."""

    def start_evaluation(self) -> None: ...

    def end_evaluation(self, scores: dict[str, float]) -> None: ...

    def add_trial_scores(self, scores: dict[str, float]) -> None: ...


class Evaluator:
    """It loads rows as `training` does. `code` is a digest of the recipe's, which may decide how a set is scored."""

    def __init__(
        self,
        sets: Any,
        config: EvalConfig,
        executor: Executor,
        batching: Batching,
        metrics: Sequence[Metric],
        hooks: EvaluationHooks,
        training: Loader,
        code: str,
    ) -> None:
        self.sets = _by_name(sets)
        self.config, self.executor, self.batching, self.metrics = config, executor, batching, metrics
        self.hooks, self._training, self.seed, self._code = hooks, training, training.options.seed, code
        self._set_metrics = [metric for metric in metrics if isinstance(metric, SetMetric) and metric.keys != []]
        self.engine, self.world = executor.engine, executor.engine.world
        self.tests = [name for name in self.sets if is_test(name)]
        """Scored only once, at the end, with the weights that the run ends with."""
        self.regular = [name for name in self.sets if name not in self.tests]
        self.listed: dict[str, dict[str, list[Any]]] = {}
        self._bases: dict[str, str] = {}
        # An iterable with a state would otherwise go on from wherever its last evaluation left it.
        self._starts = {name: snapshot(data) for name, data in self.sets.items() if self.world.is_main}

    @property
    def has_work(self) -> bool:
        """During training."""
        return bool(self.regular) or (self.hooks.evaluate and (self.config.is_regular or self.config.at_start))

    def is_due(self, step: int, ends_epoch: bool, is_last: bool) -> bool:
        if not self.has_work:
            return False
        return is_last or is_multiple(step, self.config.every) or (ends_epoch and self.config.each_epoch)

    def evaluate(self, names: Sequence[str], step: int) -> dict[str, float]:
        """`score`, for the hooks to see and add to."""
        self.hooks.start_evaluation()
        with self.executor.clock("evaluation"):
            scores = self.score(names, step)
        self.hooks.end_evaluation(scores)
        return scores

    def score(self, names: Sequence[str], step: int, limit: int | None = None) -> dict[str, float]:
        """`step` is that of the weights."""
        scores, self.listed = {}, {}
        context = StepContext(self.engine, step, self.seed, training=False)
        flag = f"--eval.micro_batch_size (unset, it follows {self._training.budget.flag})"
        self.engine.use_evaluation_weights()
        with evaluating(*self.engine.trained.modules), seeds.seeded(0, self.engine.device):
            for name in names:
                with self.engine.advice.while_scoring(flag, self.config.micro_batch_size):
                    values = self._score(name, context, limit or self.config.max_rows)
                for metric in self._set_metrics:
                    for key, value in self._score_own_pass(metric, name, limit or self.config.max_rows).items():
                        values[f"{type(metric).__name__.lower()}_{key}" if key in values else key] = value
                scores.update({f"eval/{name}/{key}": value for key, value in values.items()})
        return scores

    def _score(self, name: str, context: StepContext, limit: int | None) -> dict[str, float]:
        if isinstance(benchmark := self.sets[name], Benchmark):
            return benchmark.score(self.engine, limit)
        size = self.config.micro_batch_size or self._training.micro_batch_size
        tokens = None if self.config.micro_batch_size else self._training.budget.tokens
        rows = size * self.engine.data_size * self.executor.least_passes
        length = indexed_length(self.sets[name])
        if length and limit:
            length = min(length, limit)
        workers = self._training.options.workers if length and length > _STEPS_FOR_WORKERS * rows else 0
        options = LoaderOptions(Plan(rows), self.seed, workers=workers, limit=limit, resumable=False)
        loader = self.batching.open(self.sets[name], options, Budget(tokens=tokens) if tokens else Budget(size))
        loader.seek(0, {**loader.start, "state": self._starts.get(name)})

        recorder = Recorder([metric for metric in self.metrics if not isinstance(metric, SetMetric)])
        with progress_bar(total=length, desc=f"evaluating {name}", unit="row", leave=False, delay=1) as bar:
            try:
                while loader.cursor["epoch"] == 0:
                    bar.update(self._score_next(loader, context, recorder))
            finally:
                loader.stop_workers()
        values = self._compute(name, recorder)
        if "loss" not in values:
            raise UsageError(
                f"The evaluation set {name!r} has nothing to score: no row has a target, so its weight is 0."
            )
        return {"loss": values.pop("loss"), **values}

    def _score_own_pass(self, metric: SetMetric, name: str, limit: int | None) -> dict[str, float]:
        recorder = Recorder([metric])
        for place, outputs in metric.outputs(self.engine, name, limit):
            recorder.measure(outputs, place)
        return self._compute(name, recorder)

    def _compute(self, name: str, recorder: Recorder) -> dict[str, float]:
        own = recorder.on_host()
        with liveness.working("computing the metrics of an evaluation"):
            values = recorder.compute(self.engine.combine(own, merged))
        self.listed.setdefault(name, {}).update(recorder.listed)
        return values

    def _score_next(self, loader: Loader, context: StepContext, recorder: Recorder) -> int:
        """Returns the number of rows, over all ranks."""
        share = loader.peek().after(loader.cursor["offset"])
        micro_batches = self.executor.micro_batches(context, share, loader.splitter, recorder)
        seed = seeds.derive(self.seed, "eval")
        for micro_batch, loss in self.executor.forward_each(context, micro_batches, recorder, seed):
            recorder.average("loss", loss, micro_batch.weight)
        loader.advance()
        return share.dealt.size

    def basis(self, name: str) -> str:
        """A digest of all that a set's scores depend on, besides the weights. Every rank must ask together."""
        if name not in self._bases:
            rows = self.world.on_main(lambda: self._digest(name))
            metrics = [[type(metric).__name__, metric.keys, *metric.scoring.items()] for metric in self.metrics]
            how = self.config.max_rows, self.engine.layout.precision, self.executor.task.scoring, metrics, self._code
            self._bases[name] = fingerprint(rows, repr(how))
        return self._bases[name]

    def _digest(self, name: str) -> str:
        data = self.sets[name]
        if known := data_info(data).digest:
            return known
        length = indexed_length(data)
        rewind(data, self._starts[name])
        rows = map(data.__getitem__, range(length)) if length else data
        with seeds.seeded(0):
            return rows_digest(islice(rows, self.config.max_rows))

    def samples(self) -> dict[str, str]:
        """For each indexed set, a cheap digest for ranks to compare. Only the main process reads the other sets."""
        found = {}
        for name, data in self.sets.items():
            if not isinstance(data, Benchmark) and (length := indexed_length(data)):
                digest = data_info(data).digest or sample_digest(data, length)
                found[f"the {name} set"] = f"{length:,} rows ({digest[:12]})"
        return found


def _by_name(sets: Any) -> dict[str, Any]:
    if sets is None:
        return {}
    named = dict(sets) if isinstance(sets, Mapping) else {"validation": sets}
    for name, data in named.items():
        if not isinstance(data, Benchmark) and indexed_length(data) is None and isinstance(data, Iterator):
            raise UsageError(
                f"The evaluation set {name!r} can be read only once. Pass a list, or an iterable that can restart."
            )
    return named
