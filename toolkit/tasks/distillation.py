"""Learn from a teacher's distribution as well as from the targets."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from toolkit import migration
from toolkit.console import count
from toolkit.core.task import Loss, Task
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.losses.divergences import Distilling, Divergence, KDConfig, TopK
from toolkit.losses.head import Logits
from toolkit.metrics.metric import Metric, exp, ratio
from toolkit.metrics.recorder import record
from toolkit.model_info import model_info
from toolkit.models.lm.frozen import Frozen
from toolkit.models.pretrained import weights_digest
from toolkit.tasks.scoring import Runner, ScoringTask


class TeacherScores(Metric):
    """A cache's top tokens give only a lower bound of the divergence, which has a name of its own."""

    in_training = False

    def __init__(self, is_exact: bool) -> None:
        self.name = "divergence" if is_exact else "top_k_divergence"

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        agreed = outputs["teacher_predictions"] == outputs["predictions"]
        sums = {"nats": outputs["teacher_losses"].sum(), "divergence": outputs["divergences"].sum()}
        return {**sums, "agreed": agreed.sum(), "count": agreed.numel()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        nats, divergence, agreement = (ratio(totals[key], totals["count"]) for key in ("nats", "divergence", "agreed"))
        return {"teacher_perplexity": exp(nats), self.name: divergence, "agreement": agreement}


class Distillation(Task):
    """`task`, such as `CausalLM()` or `Classification()`, with a teacher's divergence added to its loss.

    `teacher` is a model, or the `TeacherCache` that the data went through. `divergence` replaces the config's.
    """

    def __init__(
        self,
        task: ScoringTask,
        teacher: Any,
        config: KDConfig | None = None,
        *,
        divergence: Divergence | None = None,
        shard: bool = True,
    ) -> None:
        if not isinstance(task, ScoringTask):
            raise UsageError("Distillation wraps CausalLM or Classification. Elsewhere, use distillation_loss.")
        self.task, self.teacher, self.config, self.shard = task, teacher, config or KDConfig(), shard
        self.function = divergence or self.config.function()
        self.metrics = [*task.metrics, TeacherScores(is_exact=isinstance(teacher, torch.nn.Module) or teacher.is_whole)]
        self._live: Frozen | None = None
        self.scoring = {**task.scoring, **self.config.to_dict()}
        if known := dict(model_info(teacher).identity if isinstance(teacher, torch.nn.Module) else teacher.identity):
            self.identity: dict[str, Any] = {
                "teacher's weights": known.pop("all first weights", None),
                "teacher": known,
            }
        else:
            self.identity = {
                "teacher's weights": weights_digest(teacher),
                "teacher": migration.sampled_weights(teacher),
            }

    def setup(self, engine: Runner) -> Mapping[str, str]:
        notes = dict(self.task.setup(engine))
        if not isinstance(self.teacher, torch.nn.Module):
            return {"teacher": self.teacher.summary(), **notes}
        if self.teacher is engine.model:
            raise UsageError("The teacher and the student are one object. Make the student a copy.deepcopy of it.")
        self._live = Frozen(self.teacher, engine.layout, self.shard)
        self._teachers_task = copy.copy(self.task)
        theirs = self._teachers_task.setup(self._live)
        size = sum(parameter.numel() for parameter in self.teacher.parameters())
        about = f"{model_info(self.teacher).origin or type(self.teacher).__name__}, {count(size)} parameters, live"
        own = [f"{name}: {text}" for name, text in theirs.items() if text != notes.get(name)]
        return {"teacher": "\n".join([about, *own]), **notes}

    def split(self, model: Any, mesh: DeviceMesh) -> None:
        raise UsageError("--parallel.tensor does not work with distillation. Use accelerate_configs/fsdp.yaml alone.")

    def weight(self, batch: Any) -> float:
        return self.task.weight(batch)

    def tokens(self, batch: Any) -> int:
        return self.task.tokens(batch)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return self.task.to_device(batch, device)

    def loss(self, model: Any, batch: Any) -> Loss:
        teacher: Logits | TopK | None = None
        if self._live:
            teacher = self._live.run(lambda own: self._teachers_task.scores(own, batch).logits.cast())
        scores = self.task.scores(model, batch)
        if teacher is None:
            ids, *rest = (send(batch[f"teacher_{name}"], scores.targets.device) for name in TopK._fields)
            teacher = TopK(ids.long(), *rest)
        if len(teacher.states if isinstance(teacher, Logits) else teacher.ids) != len(scores.targets):
            raise UsageError("The teacher's outputs are not for this batch's targets. A hook must not change those.")
        entropy = self.task.cross_entropy(model, scores)
        objective = Distilling(entropy, teacher, self.config, self.function, model.training)
        loss, outputs = self.task.reduce(scores, entropy, objective)
        if model.training:
            record("ce_loss", entropy.losses)
            record("kd_loss", objective.divergences)
            return loss, outputs
        theirs = {"teacher_losses": objective.teacher_losses, "teacher_predictions": objective.teacher_choices}
        return loss, {**outputs, **theirs, "divergences": objective.divergences}
