"""Learn from a teacher's distribution as well as from the targets."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import nn

from toolkit import migration
from toolkit.console import count
from toolkit.core.engine import Engine, ExtraModule
from toolkit.core.runner import Runner
from toolkit.core.task import Loss
from toolkit.data.rows import TEACHER_FIELDS
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.losses.divergences import Distilling, Divergence, KDConfig, TopK
from toolkit.losses.head import Logits
from toolkit.metrics.metric import Metric, exp, ratio
from toolkit.metrics.recorder import record
from toolkit.model_info import model_info, parameter_count
from toolkit.models.lm.head import replacing
from toolkit.models.lm.plain import name_of
from toolkit.models.pretrained import weights_digest
from toolkit.models.teacher_cache import TeacherCache
from toolkit.tasks.scoring import Scores, ScoringTask
from toolkit.tasks.wrapper import TaskWrapper


class TeacherScores(Metric):
    """A cache's top tokens give only a lower bound of the divergence, which has a name of its own."""

    in_training = False

    def __init__(self, is_exact: bool) -> None:
        self.name = "divergence" if is_exact else "top_k_divergence"

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        agreed = outputs["agreements"]
        sums = {"nats": outputs["teacher_losses"].sum(), "divergence": outputs["divergences"].sum()}
        return {**sums, "agreed": agreed.sum(), "count": agreed.numel()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        nats, divergence, agreement = (ratio(totals[key], totals["count"]) for key in ("nats", "divergence", "agreed"))
        return {"teacher_perplexity": exp(nats), self.name: divergence, "agreement": agreement}


class Distillation(TaskWrapper):
    """`task`, such as `CausalLM()` or `Classification()`, with a teacher's divergence added to its loss.

    `teacher` is a model, or the `TeacherCache` that the data went through. `divergence` replaces the config's.
    All that `task` overrides still counts, and a loss of its own takes the place of the cross-entropy.
    """

    task: ScoringTask

    def __init__(
        self,
        task: ScoringTask,
        teacher: nn.Module | TeacherCache,
        config: KDConfig | None = None,
        *,
        divergence: Divergence | None = None,
        shard: bool = True,
    ) -> None:
        if not isinstance(task, ScoringTask):
            raise UsageError(
                "Distillation wraps CausalLM, Classification, Seq2Seq or a subclass. Elsewhere, use distillation_loss."
            )
        if not isinstance(teacher, nn.Module | TeacherCache):
            raise UsageError(f"The teacher must be a module or a TeacherCache, not a {type(teacher).__name__}.")
        super().__init__(task)
        self.teacher, self.config, self.shard = teacher, config or KDConfig(), shard
        if task.has_own_loss and not self.config.ce_weight:
            raise UsageError(f"--kd.ce_weight 0 would leave out the loss of {type(task).__name__}. Raise it.")
        self.function = divergence or self.config.function()
        self._teacher_scores = TeacherScores(is_exact=isinstance(teacher, nn.Module) or teacher.is_whole)
        self._teacher_identity = _identity_of(teacher)  # Now, before it is sharded.
        self._runner: Runner | None = None

    @cached_property
    def metrics(self) -> list[Metric]:  # type: ignore[override]
        return [*self.task.metrics, self._teacher_scores]

    @cached_property
    def scoring(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {**self.task.scoring, **self.config.to_dict()}

    @cached_property
    def identity(self) -> Mapping[str, Any]:  # type: ignore[override]
        return {**self.task.identity, **self._teacher_identity}

    @cached_property
    def couples_rows(self) -> bool | None:  # type: ignore[override]
        if type(self).loss is not Distillation.loss and self.task.couples_rows is False:
            return None  # The task's word is for its own loss, and not for a subclass's.
        return self.task.couples_rows

    def extra_modules(self) -> Mapping[str, ExtraModule]:
        modules = dict(self.task.extra_modules())
        if isinstance(self.teacher, nn.Module) and all(each.module is not self.teacher for each in modules.values()):
            if "teacher" in modules:
                raise UsageError(f'{type(self.task).__name__} has an extra module named "teacher" too. Rename it.')
            modules["teacher"] = ExtraModule(self.teacher, trained=False, shard=self.shard)
        return modules

    def setup(self, engine: Engine) -> Mapping[str, str]:
        if self.teacher is engine.model:
            raise UsageError("The teacher and the student are one object. Make the student a copy.deepcopy of it.")
        lines = self.task.setup(engine)
        if isinstance(self.teacher, TeacherCache):
            return {"teacher": self.teacher.summary(), **lines}
        self._runner = engine.add_frozen(self.teacher, self.shard)
        size, info = parameter_count(self.teacher), model_info(self.teacher)
        about = [f"{info.origin or name_of(self.teacher)}, {count(size)} parameters, live", *info.remarks]
        for name, text in self.task.choose_shortcuts(self._runner).items():
            if text != lines.get(name):
                about.append(f"{name}: {text}")
        return {"teacher": "\n".join(about), **lines}

    def loss(self, model: Any, batch: Any) -> Loss:
        live = None
        if self._runner:
            live = self._runner.run(lambda teacher: self.task.scores(teacher, batch).logits.cast())
        if self.task.has_own_loss:
            return self._beside_own_loss(model, batch, live)
        scores = self.task.scores(model, batch)
        objective = self._objective(model, batch, scores, live, self.config.ce_weight)
        loss, outputs = self.task.reduce(scores, objective.entropy, objective)
        if model.training:
            record("ce_loss", objective.entropy.losses)
            record("kd_loss", objective.divergences)
            return loss, outputs
        return loss, {**outputs, **self.task.evaluation_outputs(model, batch), **_teacher_outputs(objective)}

    def _beside_own_loss(self, model: Any, batch: Any, live: Logits | None) -> Loss:
        """Where the task's loss scores this batch, the divergence shares that forward pass."""
        score = self.task.scores
        shared: list[Scores] = []

        def score_and_keep(scored_model: Any, scored_batch: Any) -> Scores:
            scores = score(scored_model, scored_batch)
            is_differentiable = torch.is_grad_enabled() or not model.training
            if scored_model is not model or scored_batch is not batch or shared or not is_differentiable:
                return scores
            shared.append(scores)
            return scores._replace(auxiliary=None)  # A router's loss is added below, once and unweighted.

        with replacing(self.task, "scores", score_and_keep):
            result = self.task.loss(model, batch)
        own_loss, own_outputs = result if isinstance(result, tuple) else (result, {})
        scores = shared[0] if shared else score(model, batch)
        objective = self._objective(model, batch, scores, live, ce_weight=0.0)
        teacher_term, outputs = self.task.reduce(scores, objective.entropy, objective)
        if not model.training:
            return own_loss, {**outputs, **own_outputs, **_teacher_outputs(objective)}
        record("ce_loss", objective.entropy.losses)
        record("kd_loss", objective.divergences)
        return self.config.ce_weight * own_loss + teacher_term, {**outputs, **own_outputs}

    def _objective(self, model: Any, batch: Any, scores: Scores, live: Logits | None, ce_weight: float) -> Distilling:
        teacher = live or _cached_answers(batch, scores.targets.device)
        if len(teacher.states if isinstance(teacher, Logits) else teacher.ids) != len(scores.targets):
            raise UsageError("The teacher's outputs are not for this batch's targets. A hook must not change those.")
        if live:
            _refuse_other_vocabulary(scores.logits.width, live.width)
        entropy = self.task.cross_entropy(model, scores)
        return Distilling(entropy, teacher, self.config, self.function, model.training, ce_weight)


def _refuse_other_vocabulary(student: int, teacher: int) -> None:
    """From Python, no tokenizer is at hand. Padding and added tokens explain only a small difference."""
    if abs(student - teacher) > 1024 + 0.1 * min(student, teacher):
        raise UsageError(
            f"The student gives {student:,} logits and the teacher {teacher:,}, so an id cannot mean the same to both. "
            "Build the student for the teacher's tokenizer."
        )


def _identity_of(teacher: nn.Module | TeacherCache) -> dict[str, Any]:
    known = dict(teacher.identity if isinstance(teacher, TeacherCache) else model_info(teacher).identity)
    if isinstance(teacher, nn.Module) and not known:
        return {"teacher's weights": weights_digest(teacher), "teacher": migration.sampled_weights(teacher)}
    return {"teacher's weights": known.pop("all first weights", None), "teacher": known}


def _cached_answers(batch: Any, device: torch.device) -> TopK:
    if not (isinstance(batch, Mapping) and batch.keys() >= set(TEACHER_FIELDS)):
        raise UsageError(
            "A batch lacks the cached teacher's answers. Train on what TeacherCache.attach returns, or use a live "
            "teacher for rows that are made during the run."
        )
    ids, log_probs, losses = (send(batch[name], device) for name in TEACHER_FIELDS)
    return TopK(ids.long(), log_probs, losses)


def _teacher_outputs(objective: Distilling) -> dict[str, Any]:
    return {
        "teacher_losses": objective.teacher_losses,
        "agreements": objective.teacher_choices == objective.entropy.predictions,
        "divergences": objective.divergences,
    }
