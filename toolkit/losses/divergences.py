"""The distillation loss, a block of positions at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from toolkit.errors import UsageError
from toolkit.losses.head import CrossEntropy, Logits, Objective, summed_loss, top_class
from toolkit.optim.lookup import find
from toolkit.settings import SettingError, Settings, setting

Divergence = Callable[[Tensor, Tensor], Tensor]
"""From the student's and the teacher's log-probabilities, each (positions, classes), to a value for each position."""

TINY = 1e-30  # The least probability of "all other tokens", which keeps its logarithm finite.


@dataclass
class KDConfig(Settings):
    """The distillation loss: its terms, their weights, and whose text the teacher scores."""

    weight: float = setting(0.5, minimum=0)
    """Weight of the divergence from the teacher, which is also multiplied by temperature**2."""
    ce_weight: float = setting(0.5, minimum=0)
    """Weight of the cross-entropy with the data's own targets."""
    temperature: float = setting(1.0, minimum=1e-3)
    """Both distributions are softened by this in the divergence."""
    divergence: str = "forward_kl"
    """forward_kl, reverse_kl, jsd, or the import path of a function of (student, teacher) log-probabilities."""
    beta: float = setting(0.5, minimum=1e-6, below=1)
    """For jsd, the teacher's share of the mixture: near 0 it acts like forward_kl, and near 1 like reverse_kl."""
    on_policy: float = setting(0.0, minimum=0, maximum=1)
    """The share of rows whose answer the student samples, for the teacher to score. They have no cross-entropy."""
    max_new_tokens: int | None = setting(None, minimum=1)
    """Tokens at most in a sampled answer. Unset: 256, or for an encoder-decoder --data.target_len."""
    hidden_weight: float = setting(0.0, minimum=0)
    """Weight of matching the teacher's hidden states, through learned projections."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.uses_teacher or self.ce_weight):
            raise SettingError("weight", "and --kd.ce_weight are both 0, which leaves no loss. Raise one.")
        self._need(self.weight > 0, "a --kd.weight above 0", "on_policy")
        self._need(self.divergence.lower() == "jsd", "--kd.divergence jsd", "beta")
        self.function()

    @property
    def uses_teacher(self) -> bool:
        """Whether the teacher has a part in the loss, so that rows without labels count."""
        return bool(self.weight or self.hidden_weight)

    def function(self) -> Divergence:
        known = {"forward_kl": forward_kl, "reverse_kl": reverse_kl, "jsd": partial(jsd, beta=self.beta)}
        return find("--kd.divergence", self.divergence, known)


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return (teacher.exp() * (teacher - student)).sum(-1)


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    return forward_kl(teacher, student)


def jsd(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    mixture = torch.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * forward_kl(mixture, teacher) + (1 - beta) * forward_kl(mixture, student)


def distillation_loss(student: Tensor, teacher: Tensor, targets: Tensor, config: KDConfig | None = None) -> Tensor:
    """The mean loss from both models' logits, each (..., classes), for your own loop. Negative targets are ignored."""
    config, wanted = config or KDConfig(), targets >= 0
    if config.on_policy or config.hidden_weight:
        raise UsageError("on_policy and hidden_weight need the models, and not only logits. Use the task Distillation.")
    objective = Distilling(CrossEntropy(targets[wanted]), Logits(teacher[wanted]), config, config.function(), True)
    return summed_loss(Logits(student[wanted]), objective) / wanted.sum().clamp(min=1)


class TopK(NamedTuple):
    """A teacher's answer for each target, as a cache holds it."""

    ids: Tensor
    log_probs: Tensor
    """At the temperature: one for each id, and last one for all other tokens together."""
    losses: Tensor


class TopTokens(CrossEntropy):
    """Keeps what a `TopK` holds, from a teacher's logits. Ids past `vocabulary` are only padding."""

    def __init__(self, targets: Tensor, k: int, temperature: float, vocabulary: int) -> None:
        super().__init__(targets)
        self.k, self.temperature, self.vocabulary = k, temperature, vocabulary
        self.ids = targets.new_empty(len(targets), k)
        self.log_probs = self.losses.new_empty(len(targets), k + 1)

    def __call__(self, logits: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        log_probs = (logits[:, : self.vocabulary] / self.temperature).log_softmax(dim=1)
        top, self.ids[rows] = log_probs.topk(self.k, dim=1)
        rest = log_probs.exp_().scatter_(1, self.ids[rows], 0.0).sum(dim=1, keepdim=True).clamp(min=TINY)
        self.log_probs[rows] = torch.cat([top.clamp(min=-6e4), rest.log()], dim=1)  # They are stored in fp16.
        return super().__call__(logits, rows, differentiate)


class Distilling(Objective):
    """`ce_weight * entropy + weight * temperature**2 * divergence`. Keeps each position's divergence, and the
    teacher's loss and top class."""

    def __init__(
        self,
        entropy: CrossEntropy,
        teacher: Logits | TopK,
        config: KDConfig,
        function: Divergence,
        training: bool,
        ce_weight: float | None = None,
    ) -> None:
        """`ce_weight` replaces the config's. Outside training, the loss is the cross-entropy alone."""
        self.entropy, self.function, self.temperature, self.training = entropy, function, config.temperature, training
        self.ce_weight = config.ce_weight if ce_weight is None else ce_weight
        self.kd_weight = config.weight * config.temperature**2
        if not training:
            self.ce_weight, self.kd_weight = 1.0, 0.0
        self.teacher = teacher.cast() if isinstance(teacher, Logits) else teacher
        self.divergences = torch.empty_like(entropy.losses)
        self.teacher_losses = teacher.losses if isinstance(teacher, TopK) else torch.empty_like(entropy.losses)
        self.teacher_choices = teacher.ids[:, 0] if isinstance(teacher, TopK) else torch.empty_like(entropy.targets)
        self._buffer: Tensor | None = None

    def kept(self) -> list[Tensor]:
        scores_teacher = isinstance(self.teacher, Logits) and not self.training
        of_teacher = [self.teacher_losses, self.teacher_choices] if scores_teacher else []
        return [*self.entropy.kept(), self.divergences, *of_teacher]

    def begin(self, rows: slice) -> None:
        if isinstance(self.teacher, Logits):
            if self._buffer is None or len(self._buffer) < rows.stop - rows.start:
                self._buffer = self.teacher.new_chunk(rows.stop - rows.start)
            self._chunk, self._start = self.teacher.project(rows, self._buffer), rows.start

    def __call__(self, logits: Tensor, rows: slice, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        loss, gradient = self.entropy(logits, rows, differentiate)
        if isinstance(self.teacher, Logits):
            values, slope = self._against_all(self.teacher, logits, rows, differentiate)
        else:
            values, slope = self._against_top(self.teacher, logits, rows, differentiate)
        self.divergences[rows] = values
        if gradient is not None and slope is not None:
            gradient.mul_(self.ce_weight)[:, : slope.shape[1]].add_(slope, alpha=self.kd_weight / self.temperature)
        return self.ce_weight * loss + self.kd_weight * values.sum(), gradient

    def _soften(self, logits: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature

    def _against_all(
        self, teacher: Logits, logits: Tensor, rows: slice, differentiate: bool
    ) -> tuple[Tensor, Tensor | None]:
        theirs = teacher.finish(self._chunk[rows.start - self._start : rows.stop - self._start])
        if not self.training:
            targets = self.entropy.targets[rows, None]
            self.teacher_losses[rows] = -theirs.log_softmax(dim=1).gather(1, targets)[:, 0]
            self.teacher_choices[rows] = top_class(theirs)
        shared = min(logits.shape[1], theirs.shape[1])  # Beyond it, one vocabulary is only padding.
        student, target = (self._soften(each[:, :shared]).log_softmax(dim=1) for each in (logits, theirs))
        if self.function is forward_kl:  # The usual case, in half the sweeps that autograd would take.
            wanted = target.exp()
            values = target.sub_(student).mul_(wanted).sum(dim=1)
            return values, student.exp_().sub_(wanted) if differentiate else None
        values, slope = self._differentiated(student, target, differentiate)
        return values, None if slope is None else slope - student.exp() * slope.sum(dim=1, keepdim=True)

    def _against_top(
        self, teacher: TopK, logits: Tensor, rows: slice, differentiate: bool
    ) -> tuple[Tensor, Tensor | None]:
        ids, softened = teacher.ids[rows], self._soften(logits)
        probabilities = softened.softmax(dim=1)
        top = self.entropy.predictions[rows, None]
        listed = softened.gather(1, ids) - softened.gather(1, top) + probabilities.gather(1, top).log()
        rest = probabilities.scatter_(1, ids, 0.0).sum(dim=1, keepdim=True).clamp(min=TINY)
        target = teacher.log_probs[rows].float().log_softmax(dim=1)  # Rounded for storage, they no longer sum to 1.
        values, slope = self._differentiated(torch.cat([listed, rest.log()], dim=1), target, differentiate)
        if slope is None:
            return values, None
        total = slope.sum(dim=1, keepdim=True)
        probabilities.mul_(slope[:, -1:] / rest - total)
        return values, probabilities.scatter_(1, ids, slope[:, :-1] - listed.exp() * total)

    def _differentiated(self, student: Tensor, target: Tensor, differentiate: bool) -> tuple[Tensor, Tensor | None]:
        """The divergence, and its gradient with respect to the student's log-probabilities."""
        with torch.set_grad_enabled(differentiate):
            leaf = student.detach().requires_grad_(differentiate)
            values = self.function(leaf, target)
            if values.shape != student.shape[:1]:
                raise UsageError(
                    f"A divergence must return one value for each position, not shape {tuple(values.shape)}."
                )
            return values.detach(), torch.autograd.grad(values.sum(), leaf)[0] if differentiate else None
