"""Next-token prediction."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.data.rows import IGNORE
from toolkit.devices import send
from toolkit.models.generation import describe_generation
from toolkit.models.limits import describe_limits
from toolkit.models.lm.checks import choose_decoder
from toolkit.models.lm.decoder import Decoder
from toolkit.tasks.scoring import Runner, Scores, ScoringTask

Batch = Mapping[str, Tensor]


class CausalLM(ScoringTask):
    """A transformers causal model on batches from `collate_rows`. Metrics also receive each target's row, as `rows`."""

    decoder = Decoder()

    def setup(self, engine: Runner) -> Mapping[str, str]:
        self.compiled = engine.compiled
        self.decoder, about = choose_decoder(engine, self.config.chunked, self.config.packed)
        brought = {**describe_limits(engine.model), **describe_generation(engine.model)}
        return {"fast path": about, **brought}

    def weight(self, batch: Batch) -> float:
        return int((batch["targets"] != IGNORE).sum())

    def tokens(self, batch: Batch) -> int:
        return int(batch["length"].sum())

    def to_device(self, batch: Batch, device: torch.device) -> Batch:
        return batch  # It is laid out on the CPU, and only what the model needs is sent.

    def scores(self, model: Any, batch: Batch) -> Scores:
        wanted = batch["targets"] != IGNORE
        logits, auxiliary = self.decoder(model, batch, wanted)
        targets = send(batch["targets"][wanted], logits.states.device)
        return Scores(logits, targets, {"rows": wanted.nonzero()[:, 0]}, auxiliary)
