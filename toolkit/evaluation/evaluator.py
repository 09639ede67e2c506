"""Score named data sets: every row once, in flat memory, without disturbing training."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from toolkit import seeds
from toolkit.console import progress_bar
from toolkit.core.engine import Engine
from toolkit.core.passes import forward, plan_passes
from toolkit.core.runner import evaluating
from toolkit.core.task import Task
from toolkit.distributed.device import explaining_memory
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loader.batches import Collate, Feed, indexed_length
from toolkit.loader.digests import rows_digest, sample_digest
from toolkit.loader.iterables import rewind, snapshot
from toolkit.metrics import Metric
from toolkit.metrics.recorder import Recorder
from toolkit.runtime.records import is_test
from toolkit.settings import Settings, setting

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig


@dataclass
class EvalConfig(Settings):
    every: int = setting(0, minimum=0, neutral=True)
    """Steps between evaluations; 0 means only at the end."""
    each_epoch: bool = setting(False, neutral=True)
    """Evaluate at the end of every epoch too."""
    micro_batch_size: int | None = setting(None, minimum=1, per_launch=True)
    """Rows per forward pass in evaluation. Unset: as in training."""
    max_rows: int | None = setting(None, minimum=1, neutral=True)
    """Score only this many rows from the start of each set."""
    patience: int = setting(0, minimum=0)
    """Finish early after this many evaluations in a row without a new best (by checkpoint.best, or else the loss);
    0 means never."""
    only: bool = setting(False, per_launch=True)
    """Evaluate the model as it is, and train nothing."""


class Evaluator:
    def __init__(
        self,
        engine: Engine,
        task: Task,
        sets: Any,
        collate: Collate | None,
        metrics: Sequence[Metric],
        config: "TrainConfig",
        code: str = "",
    ) -> None:
        """`code` is a digest of the recipe's, which may decide how a set is scored."""
        self._code, self._bases = code, dict[str, str]()
        self.engine, self.task, self.collate, self.metrics, self.config = engine, task, collate, metrics, config
        self.sets = {} if sets is None else dict(sets) if isinstance(sets, Mapping) else {"validation": sets}
        for name, data in self.sets.items():
            if indexed_length(data) is None and isinstance(data, Iterator):
                raise UsageError(f"The evaluation set {name!r} can be read only once. Pass a list, or a class.")
        # An iterable with a state would otherwise go on from wherever its last evaluation left it.
        self._starts = {name: snapshot(data) for name, data in self.sets.items() if engine.layout.world.is_main}
        self.listed: dict[str, dict[str, list[Any]]] = {}
        self.tests = [name for name in self.sets if is_test(name)]
        """Scored only once, at the end, with the weights that the run ends with."""
        self.regular = [name for name in self.sets if name not in self.tests]

    def score(self, names: Sequence[str], limit: int | None = None) -> dict[str, float]:
        scores, self.listed = {}, {}
        self.engine.use_evaluation_weights()
        with evaluating(self.engine.model), seeds.seeded(0, self.engine.device):
            for name in names:
                with explaining_memory("--eval.micro_batch_size (unset, it follows --micro_batch_size)"):
                    values = self._score(name, limit or self.config.eval.max_rows)
                scores.update({f"eval/{name}/{key}": value for key, value in values.items()})
        return scores

    def basis(self, name: str) -> str:
        """A digest of all that a set's scores depend on, besides the weights. Every rank must ask together."""
        if name not in self._bases:
            rows = self.engine.layout.world.on_main(lambda: self._digest(name))
            metrics = [[type(metric).__name__, getattr(metric, "keys", None)] for metric in self.metrics]
            how = self.config.eval.max_rows, self.config.precision, self.task.scoring, metrics, self._code
            self._bases[name] = fingerprint(rows, repr(how))
        return self._bases[name]

    def _digest(self, name: str) -> str:
        data, length = self.sets[name], indexed_length(self.sets[name])
        if hasattr(data, "digest"):
            return data.digest
        rewind(data, self._starts[name])
        with seeds.seeded(0):
            return rows_digest(
                islice(map(data.__getitem__, range(length)) if length else data, self.config.eval.max_rows)
            )

    def samples(self) -> dict[str, str]:
        """For each indexed set, a cheap digest for ranks to compare. Only the main process reads the other sets."""
        found = {}
        for name, data in self.sets.items():
            if length := indexed_length(data):
                digest = data.digest if hasattr(data, "digest") else sample_digest(data, length)
                found[f"the {name} set"] = f"{length:,} rows ({digest[:12]})"
        return found

    def _score(self, name: str, limit: int | None) -> dict[str, float]:
        config, layout = self.config, self.engine.layout
        size = config.eval.micro_batch_size or config.rows_per_pass or layout.share(config.batch_size)
        rows = size * layout.data_ranks
        length = min(indexed_length(self.sets[name]) or 0, limit or math.inf)
        feed = Feed(
            self.sets[name],
            self.collate,
            self.task.weight,
            layout,
            sizes=lambda step: rows,
            micro=None,
            seed=config.seed,
            shuffle=False,
            workers=config.workers if length > 32 * rows else 0,  # Starting workers costs more than a small set.
            limit=limit,
            resumable=False,
        )
        feed.seek(0, {**feed.start, "state": self._starts.get(name)})
        recorder = Recorder(self.metrics)
        with progress_bar(total=length or None, desc=f"evaluating {name}", unit="row", leave=False, delay=1) as bar:
            try:
                while not feed.cursor["epoch"]:
                    share, start = feed.peek(), feed.cursor["offset"]
                    seed = seeds.derive(config.seed, "eval", start)
                    for each in plan_passes(share, feed):
                        loss = forward(self.engine, self.task, each, recorder, seed, start)
                        recorder.average("loss", loss, each.weight)
                    feed.advance()
                    bar.update(min(rows, length - start) if length else rows)
            finally:
                feed.rest()
        values = recorder.compute(layout.gather_data_ranks(recorder.on_host()))
        self.listed[name] = recorder.listed
        if "loss" not in values:
            raise UsageError(f"The evaluation set {name!r} has nothing to score: its weight is 0. Check its rows.")
        return {"loss": values.pop("loss"), **values}
