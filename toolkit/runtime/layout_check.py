"""Refuse what the launch's layout cannot do, before any weight is loaded."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from toolkit.core.config import TrainConfig
from toolkit.core.task import Task
from toolkit.distributed.features import Feature, require
from toolkit.distributed.layout import asked_ways
from toolkit.evaluation.benchmark import Benchmark
from toolkit.evaluation.set_metric import SetMetric
from toolkit.metrics import Metric
from toolkit.optim.optimizers import resolve_optimizer

_KNOWN = ("torch", "transformers", "toolkit")


def refuse_unsupported(
    model: nn.Module,
    task: Task,
    config: TrainConfig,
    optimizer: Optimizer | None = None,
    evals: Any = None,
    metrics: Sequence[Metric] = (),
) -> None:
    def features() -> Iterator[Feature]:
        yield from task.layout_needs(model)
        if task.extra_modules():
            yield Feature.EXTRA_MODULE
        if task.prepares_steps:
            yield Feature.OWN_STEP
        kind = resolve_optimizer(config.optim)[0] if optimizer is None else type(optimizer)
        if kind.__module__.partition(".")[0] not in _KNOWN:
            yield Feature.OTHER_OPTIMIZER
        if any(isinstance(each, Benchmark) for each in (evals.values() if isinstance(evals, Mapping) else [evals])):
            yield Feature.GENERATING
        if any(isinstance(metric, SetMetric) and metric.keys != [] for metric in metrics):
            yield Feature.GENERATING

    if ways := asked_ways(config.parallel) - {"tensor"}:  # A task refuses that as it splits its model.
        require(ways, features())
