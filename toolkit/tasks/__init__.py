"""Training objectives, and what they are given."""

from toolkit.losses.divergences import KDConfig, distillation_loss
from toolkit.models.teacher_cache import TeacherCache
from toolkit.tasks.answers import AnswerConfig, Answers
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.classification import Classification
from toolkit.tasks.distillation import Distillation
from toolkit.tasks.scoring import LossConfig
from toolkit.tasks.seq2seq import GenerateConfig, Seq2Seq

__all__ = [
    "AnswerConfig",
    "Answers",
    "CausalLM",
    "Classification",
    "Distillation",
    "GenerateConfig",
    "KDConfig",
    "LossConfig",
    "Seq2Seq",
    "TeacherCache",
    "distillation_loss",
]
