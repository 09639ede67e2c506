"""One class for each row."""

from collections.abc import Mapping
from typing import Any

import torch

from toolkit.distributed.world import World
from toolkit.losses.head import Logits
from toolkit.models.limits import describe_limits
from toolkit.models.lm.padding import Padding, choose_padding, padded_logits
from toolkit.tasks.scoring import Runner, Scores, ScoringTask

_LABELLED = "labelled rows"


class Classification(ScoringTask):
    """Any model that returns logits. A batch is its keyword arguments and `labels`, or a sequence that ends in them.

    Among keyword arguments, a row with a negative label is ignored.
    """

    padding: Padding | None = None
    in_step: World | None = None

    def setup(self, engine: Runner) -> Mapping[str, str]:
        self.padding = choose_padding(engine)
        self.in_step = engine.layout.world if engine.layout.fsdp else None
        return {"padding": self.padding.value, **describe_limits(engine.model)} if self.padding else {}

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
        inputs = {key: value for key, value in batch.items() if key not in ("labels", _LABELLED)}
        if self.padding and "input_ids" in inputs and getattr(inputs.get("attention_mask"), "ndim", 0) == 2:
            logits = padded_logits(model, inputs, self.padding, self.in_step)
        else:
            output = model(**inputs)
            logits = getattr(output, "logits", output)
        if _LABELLED in batch:
            return Scores(Logits(logits[batch[_LABELLED]]), batch["labels"][batch[_LABELLED]])
        return Scores(Logits(logits), batch["labels"])


def _has_unlabelled(batch: Any) -> bool:
    labels = batch.get("labels") if isinstance(batch, Mapping) else None
    return isinstance(labels, torch.Tensor) and labels.ndim == 1 and bool((labels < 0).any())
