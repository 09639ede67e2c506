"""Totals of metrics and recorded values. They stay on the device until someone reads them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from toolkit.errors import UsageError, suggest
from toolkit.metrics.metric import Metric, ratio

Reduce = Literal["mean", "sum", "max", "l2"]
Key = tuple[str, str, str]  # (how to combine, whose it is, which part)

_TAKEN = ("step", "loss", "loss_avg", "lr", "beta2", "grad_norm", "tokens", "skipped", "overflows")

_listening: ContextVar[tuple["Recorder", float | None] | None] = ContextVar("recorder", default=None)


def record(name: str, value: Tensor | float, reduce: Reduce = "mean") -> None:
    """Log a value from a task or a hook, reduced over all calls and ranks since the last log.

    Inside a task's loss, a mean is weighted like the loss. In `prepare_step`, each of the values counts once.
    Outside a run nothing is recorded.
    """
    if listener := _listening.get():
        listener[0].record(name, value, reduce, listener[1])


class Recorder:
    def __init__(self, metrics: Sequence[Metric] = ()) -> None:
        self.metrics = {f"{index}:{type(metric).__name__}": metric for index, metric in enumerate(metrics)}
        self.totals: dict[Key, Any] = {}
        self.listed: dict[str, list[Any]] = {}
        """The joined lists that `compute` last saw."""

    @contextmanager
    def listening(self, weight: float | None = 1.0) -> Iterator[None]:
        """Take what `record` is given in the block. With no `weight`, a call weighs as many values as it has."""
        token = _listening.set((self, weight))
        try:
            yield
        finally:
            _listening.reset(token)

    def record(self, name: str, value: Tensor | float, reduce: Reduce = "mean", weight: float | None = 1.0) -> None:
        if reduce not in get_args(Reduce):
            raise UsageError(f"record({name!r}) cannot reduce by {reduce!r}. {suggest(reduce, get_args(Reduce))}")
        if name.removeprefix("train/") in _TAKEN:
            raise UsageError(f"record({name!r}) would overwrite what the loop logs under that name. Choose another.")
        if weight is None:
            weight = torch.as_tensor(value).numel()
        if reduce == "mean":
            self.average(name, value, weight)
        elif weight:
            values = _precise(value)
            total = values.max() if reduce == "max" else values.square().sum() if reduce == "l2" else values.sum()
            self._add((reduce, name, "total"), total)

    def average(self, name: str, value: Tensor | float, weight: float) -> None:
        if weight:
            self._add(("mean", name, "total"), _precise(value).mean() * weight)
            self._add(("mean", name, "weight"), weight)

    def measure(self, outputs: Mapping[str, Any], place: int) -> None:
        """Add one micro-batch to every metric. `place` is that of its first row, which orders what is listed."""
        for owner, metric in self.metrics.items():
            for part, value in metric.measure(outputs).items():
                self._add(("metric", owner, part), [(place, value)] if isinstance(value, list) else _precise(value))

    def absorb(self, totals: Mapping[Key, Any]) -> None:
        for key, value in totals.items():
            self._add(key, value)

    def absorb_from_host(self, totals: Mapping[Key, Any]) -> None:
        self.absorb({key: torch.tensor(own) if isinstance(own, np.ndarray) else own for key, own in totals.items()})

    def _add(self, key: Key, value: Any) -> None:
        known = self.totals.get(key)
        if isinstance(known, Tensor) and known.device != value.device:  # Totals from a checkpoint are on the CPU.
            known = known.to(value)
        if known is None:
            self.totals[key] = value
        elif key[0] == "max":
            self.totals[key] = torch.maximum(known, value)
        elif isinstance(known, list):
            known += value
        else:
            self.totals[key] = known + value

    def on_host(self) -> dict[Key, Any]:
        """With arrays in place of tensors, which take a hundred times as long to unpickle."""
        return {key: value.cpu().numpy() if isinstance(value, Tensor) else value for key, value in self.totals.items()}

    def compute(self, totals: Mapping[Key, Any]) -> dict[str, float]:
        """The values that totals on the host give, such as those of all ranks `merged`."""
        grouped: dict[tuple[str, str], dict[str, Any]] = {}
        for (kind, owner, part), value in totals.items():
            if isinstance(value, list):
                value = self.listed[part] = [
                    item for _, items in sorted(value, key=lambda placed: placed[0]) for item in items
                ]
            grouped.setdefault((kind, owner), {})[part] = (
                value if isinstance(value, list) else np.asarray(value).tolist()
            )

        values: dict[str, float] = {}
        for (kind, owner), parts in grouped.items():
            if kind == "mean":
                values[owner] = ratio(parts["total"], parts["weight"])
            elif kind != "metric":
                values[owner] = parts["total"] ** 0.5 if kind == "l2" else parts["total"]
            elif owner in self.metrics:  # A resumed run may have dropped a metric.
                values.update(self.metrics[owner].compute(parts))
        return values


def merged(ranks: Iterable[Mapping[Key, Any]]) -> dict[Key, Any]:
    """Totals on the host, added in the order given, so that every run rounds alike."""
    totals: dict[Key, Any] = {}
    with np.errstate(all="ignore"):  # What is not finite is logged as that.
        for own in ranks:
            for key, value in own.items():
                if isinstance(value, list):
                    totals.setdefault(key, []).extend(value)
                elif key not in totals:
                    totals[key] = value
                else:
                    totals[key] = np.maximum(totals[key], value) if key[0] == "max" else totals[key] + value
    return totals


def stacked(ranks: Sequence[Mapping[Key, Any]]) -> dict[Key, tuple[np.ndarray, Any]]:
    """For a checkpoint: for each key, the ranks that have it and their totals. Many ranks then make no more arrays."""
    columns = {}
    for key in dict.fromkeys(key for own in ranks for key in own):
        holders = [rank for rank, own in enumerate(ranks) if key in own]
        values = [ranks[rank][key] for rank in holders]
        column = values if isinstance(values[0], list) else np.stack(np.broadcast_arrays(*values))
        columns[key] = np.array(holders), column
    return columns


def unstacked(columns: Mapping[Key, tuple[np.ndarray, Any]], rank: int, ranks: int) -> Iterator[dict[Key, Any]]:
    """The totals that one rank takes over, to `absorb`. There may have been more or fewer ranks then."""
    for key, (holders, values) in columns.items():
        for place in np.flatnonzero(holders % ranks == rank):
            if isinstance(values, list):
                yield {key: values[place]}
            elif (key[0], key[2]) == ("mean", "weight"):  # It is counted on the host.
                yield {key: values[place].item()}
            else:
                yield {key: torch.tensor(values[place])}


def _precise(value: Tensor | float) -> Tensor:
    if not isinstance(value, Tensor):
        return torch.tensor(value, dtype=torch.float64)
    return value.detach().to(torch.float32 if value.device.type == "mps" else torch.float64, copy=True)
