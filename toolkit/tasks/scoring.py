"""What the tasks share: a model gives logits for each target, and the loss is their cross-entropy."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from toolkit.core.engine import Engine
from toolkit.core.runner import Runner
from toolkit.core.task import Loss, Task
from toolkit.losses.head import CrossEntropy, Logits, Objective, Repeats, summed_entropy, summed_loss
from toolkit.metrics.recorder import record
from toolkit.models.lm.hidden import Hidden, Layers
from toolkit.models.tensor_parallel import split_model
from toolkit.settings import Settings, setting


@dataclass
class LossConfig(Settings):
    """Terms to add to the cross-entropy, and switches for the fast path."""

    label_smoothing: float = setting(0.0, minimum=0, below=1)
    """The share of each target's probability that is spread over all classes."""
    z_loss: float = setting(0.0, minimum=0)
    """Weight of logsumexp(logits)**2, which keeps logits from drifting; 1e-5 is usual."""
    chunked: bool = setting(True, neutral=True)
    """Run a language model's head and loss in chunks, where that is exact for the model."""
    packed: bool = setting(True, neutral=True)
    """Run several documents in one row of a causal model, where that is exact for it."""


class Scores(NamedTuple):
    logits: Logits
    targets: Tensor
    outputs: Mapping[str, Any] = {}
    """More for the metrics."""
    auxiliary: Tensor | None = None
    hidden: Hidden | None = None
    """The states after the task's `hidden_layers`."""
    repeats: Repeats | None = None


class ScoringTask(Task):
    """Metrics receive each target's `losses`, `predictions` and `targets`. In evaluation the loss is plain."""

    compiled = False
    """Whether the loss in training is compiled too."""
    hidden_layers: Layers = ()
    """Those whose states `scores` gives too."""

    def __init__(self, config: LossConfig | None = None) -> None:
        self.config = config or LossConfig()

    def scores(self, model: Any, batch: Any) -> Scores:
        raise NotImplementedError

    def choose_shortcuts(self, runner: Runner) -> Mapping[str, str]:
        """Find out how `scores` may run this model: the trained one, or a teacher. Returns lines for the summary."""
        return {}

    def evaluation_outputs(self, model: Any, batch: Any) -> Mapping[str, Any]:
        """More for the metrics in an evaluation, beyond the scores."""
        return {}

    @property
    def has_own_loss(self) -> bool:
        """Whether a subclass, or the object itself, has replaced `loss`."""
        return self.loss != MethodType(ScoringTask.loss, self)

    @cached_property
    def couples_rows(self) -> bool | None:  # type: ignore[override]
        return None if self.has_own_loss else False

    def setup(self, engine: Engine) -> Mapping[str, str]:
        self.compiled = engine.compiled
        with torch.compiler.set_stance("force_eager"):  # The probes' small shapes would each take a graph.
            return self.choose_shortcuts(engine)

    def split(self, model: Any, mesh: DeviceMesh) -> None:
        split_model(model, mesh)

    def loss(self, model: Any, batch: Any) -> Loss:
        scores = self.scores(model, batch)
        entropy = self.cross_entropy(model, scores)
        loss, outputs = self.reduce(scores, entropy, entropy)
        return loss, outputs if model.training else {**outputs, **self.evaluation_outputs(model, batch)}

    def cross_entropy(self, model: Any, scores: Scores) -> CrossEntropy:
        if not model.training:
            return CrossEntropy(scores.targets)
        own_z_loss = getattr(model, "z_loss_coefficient", None) or 0.0  # Bamba adds one to its loss.
        return CrossEntropy(scores.targets, self.config.label_smoothing, self.config.z_loss or own_z_loss)

    def reduce(self, scores: Scores, entropy: CrossEntropy, objective: Objective) -> tuple[Tensor, dict[str, Any]]:
        """The mean of an objective, which fills `entropy` on its way."""
        compiled = self.compiled and torch.is_grad_enabled()
        if objective is entropy:
            total = summed_entropy(scores.logits, entropy, scores.repeats, compiled)
        else:
            total = summed_loss(scores.logits, objective, compiled)
        loss = total / max(1, len(scores.targets))
        if entropy.z_loss:
            record("z_loss", entropy.z_loss * entropy.partitions.square().mean())
        if scores.auxiliary is not None:
            record("aux_loss", scores.auxiliary)
            loss = loss + scores.auxiliary
        return loss, {
            "losses": entropy.losses,
            "predictions": entropy.predictions,
            "targets": scores.targets,
            "logits_width": scores.logits.width,
            **scores.outputs,
        }
