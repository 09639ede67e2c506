"""A task or a group of the harness, as an evaluation set.

Only the main process runs the harness, and as if it were alone. Its own way of dividing documents among ranks would
give each other few-shot examples than one process draws.
"""

import math
from dataclasses import dataclass
from typing import Any

from toolkit import liveness
from toolkit.console import log
from toolkit.core.engine import Engine
from toolkit.distributed.world import join
from toolkit.evaluation.benchmark import Benchmark
from toolkit.harness.answering import answer
from toolkit.harness.config import BenchmarkEvalConfig
from toolkit.harness.lm import Encoder
from toolkit.harness.loading import load_tasks
from toolkit.harness.scoring import About, Mode, Scorer


@dataclass
class HarnessBenchmark(Benchmark):
    name: str
    about: About
    scorer: Scorer | None
    """On the main process."""
    tokenizer: Any
    config: BenchmarkEvalConfig

    @property
    def digest(self) -> str:
        return self.about.digest

    def summary(self) -> str:
        return self.about.summary

    def mode(self, metric: str) -> Mode:
        return self.about.modes.get(metric)

    def score(self, engine: Engine, limit: int | None) -> dict[str, float]:
        limit = min(filter(None, (limit, self.config.max_rows)), default=None)
        scorer, rows = self.scorer, self.config.micro_batch_size
        answers = answer(engine, self.tokenizer, scorer.requests(limit) if scorer else [], rows, self.name)

        def compute() -> dict[str, float]:
            assert scorer
            try:
                return scorer.scores(answers, limit)
            except liveness.StalledError:
                raise
            except Exception as error:  # Such as a perplexity that overflows. It is no reason to end the run.
                log.warning("The metrics of %s failed on these answers, and are logged as NaN: %r", self.name, error)
                return dict.fromkeys(self.about.modes, math.nan)

        return engine.world.on_main(compute)


def load_benchmarks(model: Any, tokenizer: Any, config: BenchmarkEvalConfig) -> dict[str, Benchmark]:
    scorers: dict[str, Scorer] = {}

    def load() -> dict[str, About]:
        encoder = Encoder(model, tokenizer)
        scorers.update({name: Scorer(name, each, encoder) for name, each in load_tasks(config, encoder).items()})
        return {name: scorer.check(config.max_rows) for name, scorer in scorers.items()}

    log.info("Loading the tasks: %s", ", ".join(config.tasks))
    found = join().on_main(load)
    return {name: HarnessBenchmark(name, about, scorers.get(name), tokenizer, config) for name, about in found.items()}
