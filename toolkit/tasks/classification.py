"""One class for each row."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit.core.runner import Runner
from toolkit.losses.head import Logits
from toolkit.models.inputs import other_fields, refuse_unused
from toolkit.models.limits import describe_limits
from toolkit.models.lm.experts import choose_experts
from toolkit.models.lm.padding import choose_padding, padded_logits
from toolkit.models.lm.plain import is_plain
from toolkit.tasks.scoring import LossConfig, Scores, ScoringTask

_LABELLED = "labelled rows"


class Classification(ScoringTask):
    """Any model that returns logits. A batch is its keyword arguments and `labels`, or a sequence that ends in them.

    Among keyword arguments, a row with a negative label is ignored.
    """

    def __init__(self, config: LossConfig | None = None) -> None:
        super().__init__(config)
        self._padded: dict[nn.Module, Callable[[Any, Mapping[str, Any]], Tensor]] = {}

    def choose_shortcuts(self, runner: Runner) -> Mapping[str, str]:
        experts = choose_experts(runner)
        if not (padding := choose_padding(runner)):
            return experts
        most = (lambda count: runner.combine(count, max)) if runner.sharded else None
        self._padded[runner.model] = partial(padded_logits, padding=padding, most=most)
        return {"padding": padding.value, **experts, **describe_limits(runner.model)}

    def weight(self, batch: Any) -> float:
        return int((batch["labels"] >= 0).sum()) if _has_unlabelled(batch) else super().weight(batch)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        # Found here, since on the device it would make the host wait.
        if _has_unlabelled(batch):
            batch = {**batch, _LABELLED: (batch["labels"] >= 0).nonzero()[:, 0]}
        return super().to_device(batch, device)

    def scores(self, model: Any, batch: Any) -> Scores:
        if not isinstance(batch, Mapping):
            output = model(*batch[:-1])
            return Scores(Logits(getattr(output, "logits", output)), batch[-1])
        inputs = other_fields(batch, ("labels", _LABELLED))
        if not (is_plain(model) or self.has_own_loss):  # A plain module refuses by itself what it does not take.
            refuse_unused(model, inputs)
        mask = inputs.get("attention_mask")
        if model in self._padded and "input_ids" in inputs and isinstance(mask, Tensor) and mask.ndim == 2:
            logits = self._padded[model](model, inputs)
        else:
            output = model(**inputs)
            logits = getattr(output, "logits", output)
        if _LABELLED in batch:
            return Scores(Logits(logits[batch[_LABELLED]]), batch["labels"][batch[_LABELLED]])
        return Scores(Logits(logits), batch["labels"])


def _has_unlabelled(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.ndim == 1 and bool((labels < 0).any())
