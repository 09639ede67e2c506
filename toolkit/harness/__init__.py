"""lm-evaluation-harness on the model in training. Only a run that has tasks imports `lm_eval`."""

from toolkit.harness.config import BenchmarkEvalConfig
from toolkit.harness.sets import with_benchmarks

__all__ = ["BenchmarkEvalConfig", "with_benchmarks"]
