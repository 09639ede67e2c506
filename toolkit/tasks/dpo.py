"""Direct preference optimisation (Rafailov et al., 2023), and IPO (Azar et al., 2023)."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.nn.functional as F

from toolkit.core.engine import Engine
from toolkit.core.task import Loss
from toolkit.data.rows import IGNORE
from toolkit.devices import send
from toolkit.distributed.blocks import turn_off_dropout
from toolkit.errors import UsageError
from toolkit.metrics.recorder import record
from toolkit.models.reference import EXPORT, ReferenceCache
from toolkit.settings import SettingError, Settings, setting
from toolkit.tasks.causal_lm import Batch, CausalLM
from toolkit.tasks.scoring import LossConfig

_TIE = 1e-3  # In nats. Rounding alone moves a sum of log-probabilities so far.


@dataclass
class DPOConfig(Settings):
    """The preference loss: DPO or IPO, with an optional supervised term."""

    beta: float = setting(0.1, minimum=0)
    """How closely the model keeps to the reference. An answer's reward is beta times its log-probability ratio."""
    loss: Literal["sigmoid", "ipo"] = "sigmoid"
    """sigmoid is DPO's. ipo pulls the margin per token towards 1 / (2 * beta), and no further."""
    sft_weight: float = setting(0.0, minimum=0)
    """Weight of a supervised term: the chosen answer's cross-entropy per token."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.beta:
            raise SettingError("beta", "must be above 0, or the loss has no gradient. 0.1 is usual.")


class DPO(CausalLM):
    """Prefer each pair's chosen answer, on batches from `Preferences`. It turns the model's dropout off.

    It logs each side's reward and log-probability, their margin, and the accuracy: the share of margins above 0.
    """

    uses_training_mode = False
    reads_first_weights = True

    def __init__(self, config: DPOConfig, reference: ReferenceCache, loss: LossConfig | None = None) -> None:
        super().__init__(loss)
        for name in ("label_smoothing", "z_loss"):
            if getattr(self.config, name):
                raise SettingError(f"loss.{name}", "is part of a cross-entropy, and no part of DPO's loss. Drop it.")
        self.dpo, self.reference = config, reference
        self.scoring = config.to_dict()
        self.identity = {"the reference": reference.digest} if reference.digest else {}
        self.couples_rows = False if type(self).loss is DPO.loss else None

    def setup(self, engine: Engine) -> Mapping[str, str]:
        lines = super().setup(engine)
        return {"reference": self.reference.fill(engine, self.log_probs), **lines}

    def weight(self, batch: Batch) -> float:
        return len(batch["length"]) // 2

    def loss(self, model: Any, batch: Batch) -> Loss:
        turn_off_dropout(model)  # Not only for this call, since backward may compute the blocks again.
        beta = self.dpo.beta
        sums = self.log_probs(model, batch).sum(dim=1)
        log_probs, ratios = sums.view(-1, 2), (sums - self.reference.scores(batch, own=sums)).view(-1, 2)
        lengths = send((batch["targets"] != IGNORE).sum(dim=1).view(-1, 2), sums.device)
        margins = ratios[:, 0] - ratios[:, 1]
        if self.dpo.loss == "sigmoid":
            losses = -F.logsigmoid(beta * margins)
        else:
            chosen, rejected = (ratios / lengths).T
            losses = (chosen - rejected - 1 / (2 * beta)).square()
        if self.dpo.sft_weight:
            supervised = -log_probs[:, 0] / lengths[:, 0]
            record("preference_loss", losses)
            record("sft_loss", supervised)
            losses = losses + self.dpo.sft_weight * supervised

        record("accuracy", torch.where(margins.abs() < _TIE, 0.5, margins > 0))
        record("margin", beta * margins)
        for index, side in enumerate(("chosen", "rejected")):
            record(f"{side}_reward", beta * ratios[:, index])
            record(f"{side}_log_prob", log_probs[:, index])
        return losses.mean()

    def state_dict(self) -> dict[str, Any]:
        return {"has reference": True}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state.get("has reference"):
            raise UsageError(f"The checkpoint is not of a DPO run, so its weights are not the reference's. {EXPORT}")
