"""Learn from a teacher's distribution as well as from the targets."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from toolkit import migration
from toolkit.console import count
from toolkit.core.context import StepContext
from toolkit.core.engine import Engine, ExtraModule
from toolkit.core.runner import Runner
from toolkit.core.task import Loss
from toolkit.data.rows import IGNORE, SAMPLED, TEACHER_FIELDS, UNLABELLED
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.loader.rows import Row
from toolkit.losses.divergences import Distilling, Divergence, KDConfig, TopK
from toolkit.losses.head import Logits
from toolkit.metrics.metric import Metric, exp, ratio
from toolkit.metrics.recorder import record
from toolkit.model_info import model_info, parameter_count
from toolkit.models.lm.plain import name_of
from toolkit.models.pretrained import weights_digest
from toolkit.models.sampling import Sample
from toolkit.models.teacher_cache import TeacherCache
from toolkit.patching import replacing
from toolkit.tasks.classification import Classification
from toolkit.tasks.hidden import HiddenMatch
from toolkit.tasks.on_policy import OnPolicy, labelled_targets
from toolkit.tasks.scoring import Scores, ScoringTask
from toolkit.tasks.seq2seq import Seq2Seq
from toolkit.tasks.wrapper import TaskWrapper

_LABELLED = "labelled targets"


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
    Matching hidden states needs the `student`, to size the projections.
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
        student: nn.Module | None = None,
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
        self._student: nn.Module | None = None
        self._on_policy, self._hidden = self._choose_sampling(), self._choose_layers(student)
        self._takes_unlabelled = isinstance(task, Classification) and self.config.uses_teacher and not task.has_own_loss

    def _live_teacher(self, flag: str) -> nn.Module:
        if isinstance(self.teacher, TeacherCache):
            raise UsageError(f"{flag} needs the teacher itself, and not a cache of its answers. Drop --teacher.cache.")
        return self.teacher

    def _choose_sampling(self) -> OnPolicy | None:
        """An encoder-decoder's teacher answers the rows that have no target, also where the student answers none."""
        config, task = self.config, self.task
        if config.on_policy and task.has_own_loss:
            raise UsageError(f"--kd.on_policy would train the loss of {type(task).__name__} on samples. Drop it.")
        if not (config.on_policy or (isinstance(task, Seq2Seq) and config.uses_teacher and not task.has_own_loss)):
            return None
        return OnPolicy(task, self._live_teacher("--kd.on_policy"), config.on_policy, config.max_new_tokens)

    def _choose_layers(self, student: nn.Module | None) -> HiddenMatch | None:
        if not self.config.hidden_weight:
            return None
        teacher = self._live_teacher("--kd.hidden_weight")
        if student is None:
            raise UsageError("--kd.hidden_weight needs the student's shape. Give Distillation student=model.")
        return HiddenMatch(student, teacher)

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
        if self._hidden:
            modules["hidden_projections"] = ExtraModule(self._hidden.projections, trained=True)
        return modules

    def setup(self, engine: Engine) -> Mapping[str, str]:
        if self.teacher is engine.model:
            raise UsageError("The teacher and the student are one object. Make the student a copy.deepcopy of it.")
        lines, self._student = self.task.setup(engine), engine.model
        if isinstance(self.teacher, TeacherCache):
            return {"teacher": self.teacher.summary(), **lines}
        self._runner = engine.add_frozen(self.teacher, self.shard)
        size, info = parameter_count(self.teacher), model_info(self.teacher)
        about = [f"{info.origin or name_of(self.teacher)}, {count(size)} parameters, live", *info.remarks]
        for name, text in self.task.choose_shortcuts(self._runner).items():
            if text != lines.get(name):
                about.append(f"{name}: {text}")
        own = {"teacher": "\n".join(about)}
        if self._on_policy:
            self._on_policy.setup(engine.model)
        if self._on_policy and self.config.on_policy:
            own["on-policy"] = self._on_policy.summary()
        if self._hidden:
            own["states"] = self._hidden.summary()
        return {**own, **lines}

    @property
    def prepares_steps(self) -> bool:
        is_overridden = type(self).prepare_step is not Distillation.prepare_step
        return self.task.prepares_steps or bool(self._on_policy) or is_overridden

    def prepare_step(self, context: StepContext, rows: list[Row]) -> Sequence[Row | list[Row]]:
        prepared = self.task.prepare_step(context, rows)
        return self._on_policy.prepare(context, prepared) if self._on_policy and context.training else prepared

    @property
    def last_samples(self) -> list[Sample]:
        """What the student wrote in the last step, on this rank."""
        return self._on_policy.last_samples if self._on_policy else []

    @property
    def _is_training(self) -> bool:
        return self._student is not None and self._student.training

    def _counting_unlabelled(self) -> AbstractContextManager[None]:
        """An evaluation has nothing to compare such a row with."""
        if self._takes_unlabelled and self._is_training:
            return replacing(self.task, "lowest_label", UNLABELLED)
        return nullcontext()

    def weight(self, batch: Any) -> float:
        if self.config.on_policy and self._is_training and SAMPLED not in batch:
            raise UsageError(f'--kd.on_policy marks each row as "{SAMPLED}" or not. Let collate keep that field.')
        with self._counting_unlabelled():
            return self.task.weight(batch)

    def to_device(self, batch: Any, device: torch.device) -> Any:
        if self._on_policy and isinstance(batch, Mapping) and SAMPLED in batch:
            moved = self.task.to_device(batch, device)
            return {**moved, _LABELLED: send(labelled_targets(batch), device)}
        with self._counting_unlabelled():
            return self.task.to_device(batch, device)

    def loss(self, model: Any, batch: Any) -> Loss:
        live = self._runner.run(partial(self._teachers_scores, batch=batch)) if self._runner else None
        with replacing(self.task, "hidden_layers", self._hidden.student_layers if self._hidden else ()):
            if self.task.has_own_loss:
                return self._beside_own_loss(model, batch, live)
            scores = self.task.scores(model, batch)
        labelled = batch.get(_LABELLED) if self._on_policy else None
        if self._takes_unlabelled and model.training:
            labelled, scores = scores.targets >= 0, scores._replace(targets=scores.targets.clamp(min=0))
        objective = self._objective(model, batch, scores, live, self.config.ce_weight)
        objective.entropy.counted = labelled
        loss, outputs = self.task.reduce(scores, objective.entropy, objective)
        hidden_term = self._hidden_term(scores, live)
        if not model.training:
            return loss, {**outputs, **self.task.evaluation_outputs(model, batch), **_teacher_outputs(objective)}
        record("ce_loss", objective.entropy.losses)
        record("kd_loss", objective.divergences)
        if labelled is not None:
            outputs["targets"] = scores.targets.where(labelled, IGNORE)
        return loss + hidden_term, outputs

    def _teachers_scores(self, teacher: nn.Module, batch: Any) -> Scores:
        with replacing(self.task, "hidden_layers", self._hidden.teacher_layers if self._hidden else ()):
            scores = self.task.scores(teacher, batch)
        return scores._replace(logits=scores.logits.cast())

    def _hidden_term(self, scores: Scores, live: Scores | None) -> Tensor | float:
        if not (self._hidden and live):
            return 0.0
        record("hidden_loss", loss := self._hidden.loss(scores, live))
        return self.config.hidden_weight * loss

    def _beside_own_loss(self, model: Any, batch: Any, live: Scores | None) -> Loss:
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
        teacher_term = teacher_term + self._hidden_term(scores, live)
        if not model.training:
            return own_loss, {**outputs, **own_outputs, **_teacher_outputs(objective)}
        record("ce_loss", objective.entropy.losses)
        record("kd_loss", objective.divergences)
        return self.config.ce_weight * own_loss + teacher_term, {**outputs, **own_outputs}

    def _objective(self, model: Any, batch: Any, scores: Scores, live: Scores | None, ce_weight: float) -> Distilling:
        teacher = live.logits if live else _cached_answers(batch, scores.targets.device)
        if len(teacher.states if isinstance(teacher, Logits) else teacher.ids) != len(scores.targets):
            raise UsageError("The teacher's outputs are not for this batch's targets. A hook must not change those.")
        if live:
            _refuse_other_vocabulary(scores.logits.width, live.logits.width)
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
