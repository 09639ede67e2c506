"""Put the tasks of `--eval.tasks` among a run's evaluation sets."""

from collections.abc import Mapping
from typing import Any

from toolkit.errors import UsageError, import_extra
from toolkit.harness.config import BenchmarkEvalConfig
from toolkit.metric_keys import is_test


def with_benchmarks(evals: Any, model: Any, tokenizer: Any, config: BenchmarkEvalConfig) -> Any:
    """`evals` for a Trainer, with a set for each of `config.tasks`. It loads them, and every rank must call it."""
    if not config.tasks:
        return evals
    import_extra("lm_eval", "harness", "--eval.tasks")
    from toolkit.harness.benchmark import load_benchmarks

    sets = {} if evals is None else dict(evals) if isinstance(evals, Mapping) else {"validation": evals}
    benchmarks = load_benchmarks(model, tokenizer, config)
    for name in benchmarks:
        if name in sets or is_test(name):
            raise UsageError(f"--eval.tasks has a task named {name}, as data sets are. Rename it in its YAML.")
    return sets | benchmarks
