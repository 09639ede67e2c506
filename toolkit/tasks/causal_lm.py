"""Next-token prediction."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from toolkit.core.engine import Engine
from toolkit.core.task import Loss, Task
from toolkit.data.rows import IGNORE
from toolkit.metrics.recorder import record
from toolkit.models.tensor_parallel import split_model
from toolkit.settings import Settings, setting
from toolkit.tasks.checks import choose_shortcuts
from toolkit.tasks.decoder import Decoder
from toolkit.tasks.head import CrossEntropy, summed_loss

Batch = Mapping[str, Tensor]


@dataclass
class LossConfig(Settings):
    label_smoothing: float = setting(0.0, minimum=0, below=1)
    """The share of each target's probability that is spread over the whole vocabulary."""
    z_loss: float = setting(0.0, minimum=0)
    """Weight of logsumexp(logits)**2, which keeps logits from drifting; 1e-5 is usual."""
    chunked: bool = setting(True, neutral=True)
    """Run the head and loss in chunks, where that is exact for the model."""
    packed: bool = setting(True, neutral=True)
    """Run several documents in one row, where that is exact for the model."""


class CausalLM(Task):
    """The mean cross-entropy of a transformers causal model on batches from `collate_rows`.

    Metrics receive each target's `losses`, `predictions`, `targets`, and the `rows` of the batch that they are in.
    """

    def __init__(self, config: LossConfig | None = None) -> None:
        self.config, self.decoder = config or LossConfig(), Decoder()

    def setup(self, engine: Engine) -> Mapping[str, str]:
        config = self.config
        self.decoder, notes = choose_shortcuts(engine.model, engine.run, engine.layout, config.chunked, config.packed)
        return {"fast path": notes}

    def split(self, model: Any, mesh: DeviceMesh) -> None:
        split_model(model, mesh)

    def weight(self, batch: Batch) -> float:
        return int((batch["targets"] != IGNORE).sum())

    def tokens(self, batch: Batch) -> int:
        return int(batch["length"].sum())

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return batch  # It is laid out on the CPU, and only what the model needs is sent.

    def loss(self, model: Any, batch: Batch) -> Loss:
        wanted = batch["targets"] != IGNORE
        logits, auxiliary = self.decoder(model, batch, wanted)
        entropy = self._cross_entropy(model, batch["targets"][wanted].to(logits.states.device, non_blocking=True))
        loss = summed_loss(logits, entropy) / max(1, len(entropy.targets))
        return self._finish(loss, entropy, auxiliary, wanted)

    def _cross_entropy(self, model: Any, targets: Tensor) -> CrossEntropy:
        extras = (self.config.label_smoothing, self.config.z_loss) if model.training else ()
        return CrossEntropy(targets, *extras)

    def _finish(self, loss: Tensor, entropy: CrossEntropy, auxiliary: Tensor | None, wanted: Tensor) -> Loss:
        if entropy.z_loss:
            record("z_loss", entropy.z_loss * entropy.partitions.square().mean())
        if auxiliary is not None:
            record("aux_loss", auxiliary)
            loss = loss + auxiliary
        outputs = {"losses": entropy.losses, "predictions": entropy.predictions, "targets": entropy.targets}
        return loss, {**outputs, "rows": wanted.nonzero()[:, 0]}
