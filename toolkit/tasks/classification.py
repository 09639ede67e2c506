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
from toolkit.models.lm.hidden import Hidden
from toolkit.models.lm.padding import Classified, choose_padding, classify, classify_apart
from toolkit.models.lm.plain import is_plain
from toolkit.tasks.scoring import LossConfig, Scores, ScoringTask

_COUNTED = "counted rows"


class Classification(ScoringTask):
    """Any model that returns logits. A batch is its keyword arguments and `labels`, or a sequence that ends in them.

    Among keyword arguments, a row with a negative label is ignored.
    """

    lowest_label = 0
    """A row with a lower one is ignored."""

    def __init__(self, config: LossConfig | None = None) -> None:
        super().__init__(config)
        self._apart: dict[nn.Module, Callable[..., Classified]] = {}

    def choose_shortcuts(self, runner: Runner) -> Mapping[str, str]:
        experts = choose_experts(runner)
        if not (padding := choose_padding(runner)):
            return experts
        most = (lambda count: runner.combine(count, max)) if runner.sharded else None
        self._apart[runner.model] = partial(classify_apart, padding=padding, most=most)
        return {"padding": padding.value, **experts, **describe_limits(runner.model)}

    def weight(self, batch: Any) -> float:
        return super().weight(batch) if (counted := self._counted(batch)) is None else len(counted)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        # Found here, since on the device it would make the host wait.
        if (counted := self._counted(batch)) is not None:
            batch = {**batch, _COUNTED: counted}
        return super().to_device(batch, device)

    def _counted(self, batch: Any) -> Tensor | None:
        """The rows that are not ignored. None where that is all of them."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not (isinstance(labels, Tensor) and labels.ndim == 1 and (labels < self.lowest_label).any()):
            return None
        return (labels >= self.lowest_label).nonzero()[:, 0]

    def scores(self, model: Any, batch: Any) -> Scores:
        if not isinstance(batch, Mapping):
            output = model(*batch[:-1])
            return Scores(Logits(getattr(output, "logits", output)), batch[-1])
        inputs = other_fields(batch, ("labels", _COUNTED))
        if not (is_plain(model) or self.has_own_loss):  # A plain module refuses by itself what it does not take.
            refuse_unused(model, inputs)
        mask = inputs.get("attention_mask")
        has_mask = isinstance(mask, Tensor) and mask.ndim == 2
        run = self._apart.get(model, classify) if has_mask and "input_ids" in inputs else classify
        logits, states = run(model, inputs, self.hidden_layers)
        rows = batch.get(_COUNTED, slice(None))
        hidden = None
        if states is not None:  # Each of a row's tokens has an equal share of it.
            real = inputs["attention_mask"] if has_mask else states.new_ones(states.shape[:2])
            shares = real / real.sum(dim=1, keepdim=True, dtype=torch.float32)
            hidden = Hidden(states[rows].flatten(0, 1), shares[rows].flatten())
        return Scores(Logits(logits[rows]), batch["labels"][rows], hidden=hidden)
