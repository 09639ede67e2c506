"""The contract of a metric, and the built-in ones."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from toolkit.devices import send
from toolkit.errors import UsageError


class Metric:
    """Measures each micro-batch as sums, and computes its values from their totals.

    Totals add up over micro-batches and ranks, so a metric cannot depend on how the rows were split.
    """

    in_training = True
    """Whether training batches are measured too."""

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Numbers or tensors to add up, or lists to join in row order.

        `outputs` is what the task returned beside its loss, with `loss`, `weight` and `batch` added.
        """
        raise NotImplementedError

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        """Named values from the totals, which arrive as Python numbers and lists."""
        raise NotImplementedError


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
        return {"correct": (predictions == targets).sum(), "count": (targets >= 0).sum()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"accuracy": ratio(totals["correct"], totals["count"])}


class Perplexity(Metric):
    """The exponential of the mean of `losses`, each target's cross-entropy; without those, of the task's loss."""

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if "losses" in outputs:
            return {"nats": outputs["losses"].sum(), "count": outputs["losses"].numel()}
        return {"nats": outputs["loss"] * outputs["weight"], "count": outputs["weight"]}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"perplexity": exp(ratio(totals["nats"], totals["count"]))}


class BitsPerByte(Metric):
    """Cross-entropy per byte of text, which compares across tokenizers. `token_bytes` has each id's size."""

    def __init__(self, token_bytes: Tensor) -> None:
        self.token_bytes = token_bytes

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        self.token_bytes = self.token_bytes.to(outputs["targets"].device)
        return {"nats": outputs["losses"].sum(), "bytes": self.token_bytes[outputs["targets"]].sum()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        return {"bits_per_byte": ratio(totals["nats"], totals["bytes"]) / math.log(2)}


class PerSource(Metric):
    """Loss, perplexity, accuracy and input tokens since the last log, for each source of a mixture."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        batch, losses = outputs["batch"], outputs["losses"]
        if "source" not in batch:
            return {}
        per_target = torch.stack([losses, outputs["predictions"] == outputs["targets"], torch.ones_like(losses)], dim=1)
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


def ratio(total: float, count: float) -> float:
    return total / count if count else math.nan


def exp(value: float) -> float:
    return math.inf if value > 709 else math.exp(value)
