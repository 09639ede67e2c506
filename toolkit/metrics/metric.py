"""The contract of a metric, and the built-in ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.devices import send
from toolkit.errors import UsageError, checked_objects


class Metric:
    """Measures each micro-batch as sums, and computes its values from their totals.

    Totals add up over micro-batches and ranks, so a metric cannot depend on how the rows were split.
    """

    in_training = True
    """Whether training batches are measured too."""
    keys: Sequence[str] | None = None
    """The names of its values, where its class does not tell them."""
    scoring: Mapping[str, Any] = {}
    """Its own settings that change its values. When they differ at a resume, the best checkpoint is scored again."""

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Numbers or tensors to add up, or lists to join in row order.

        `outputs` is what the task returned beside its loss, with `loss`, `weight` and `batch` added.
        """
        raise NotImplementedError

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        """Named values from the totals, which arrive as Python numbers and lists."""
        raise NotImplementedError


def as_metrics(metrics: Sequence[Metric]) -> list[Metric]:
    how = (
        'whose measure(self, outputs) returns sums such as {"errors": ..., "count": ...}, and whose compute(self, '
        'totals) returns {"name": totals["errors"] / totals["count"]}'
    )
    return checked_objects("metrics", metrics, Metric, how)


class Accuracy(Metric):
    """The share of `targets` that equal `predictions`, or the top class of `logits`. Negative targets are ignored."""

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if "targets" not in outputs or not outputs.keys() & {"predictions", "logits"}:
            raise UsageError('Accuracy needs the task to return (loss, {"logits": ..., "targets": ...}).')
        predictions = outputs["predictions"] if "predictions" in outputs else outputs["logits"].argmax(-1)
        targets = outputs["targets"]
        if predictions.shape != targets.shape:
            shapes = f"{tuple(predictions.shape)} and {tuple(targets.shape)}"
            raise UsageError(f"Accuracy needs predictions and targets of one shape, and the task returned {shapes}.")
        counted = targets >= 0
        return {"correct": ((predictions == targets) & counted).sum(), "count": counted.sum()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"accuracy": totals["correct"] / totals["count"]} if totals["count"] else {}


class Perplexity(Metric):
    """The exponential of the mean of `losses`, each target's cross-entropy; without those, of the task's loss.

    Negative `targets` are ignored.
    """

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if "losses" not in outputs:
            return {"nats": outputs["loss"] * outputs["weight"], "count": outputs["weight"]}
        if "targets" not in outputs:
            return {"nats": outputs["losses"].sum(), "count": outputs["losses"].numel()}
        losses, counted = _counted_losses("Perplexity", outputs)
        return {"nats": losses.sum(), "count": counted.sum()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"perplexity": exp(totals["nats"] / totals["count"])} if totals["count"] else {}


class BitsPerByte(Metric):
    """Cross-entropy per byte of text, which compares across tokenizers. `token_bytes` has each id's size.

    Negative `targets` are ignored.
    """

    def __init__(self, token_bytes: Tensor) -> None:
        self.token_bytes = token_bytes

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        losses, counted = _counted_losses("BitsPerByte", outputs)
        self.token_bytes = send(self.token_bytes, losses.device)
        sizes = self.token_bytes[outputs["targets"].flatten().clamp(min=0)]
        return {"nats": losses.sum(), "bytes": (sizes * counted).sum()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"bits_per_byte": ratio(totals["nats"], totals["bytes"]) / math.log(2)}


class PerSource(Metric):
    """Loss, perplexity, accuracy and input tokens since the last log, for each source of a mixture."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        batch = outputs["batch"]
        if "source" not in batch:
            return {}
        losses, counted = _counted_losses("PerSource", outputs)
        correct = (outputs["predictions"] == outputs["targets"]) & counted
        per_target = torch.stack([losses, correct, counted], dim=1)
        sources = send(batch["source"][outputs["rows"]], losses.device)
        return {
            "sums": losses.new_zeros(len(self.names), 3).index_add_(0, sources, per_target),
            "tokens": torch.bincount(batch["source"], batch["length"], len(self.names)),
        }

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        values: dict[str, float] = {}
        for name, (nats, correct, count), tokens in zip(self.names, totals["sums"], totals["tokens"], strict=True):
            values[f"{name}/tokens"] = int(tokens)
            if count:
                values[f"{name}/loss"], values[f"{name}/accuracy"] = nats / count, correct / count
                values[f"{name}/perplexity"] = exp(nats / count)
        return values


def _counted_losses(metric: str, outputs: Mapping[str, Any]) -> tuple[Tensor, Tensor]:
    """Each target's loss, which is 0 where the target is negative, and which targets count. Both are flat."""
    losses, targets = outputs["losses"].flatten(), outputs["targets"].flatten()
    if len(losses) != len(targets):
        raise UsageError(
            f"{metric} needs one loss for each target, and the task returned {len(losses)} losses and "
            f"{len(targets)} targets. Return the very targets that the losses were computed from."
        )
    counted = targets >= 0
    return losses.where(counted, 0), counted  # Selecting them would make the host wait for the device.


def ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


def exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)
