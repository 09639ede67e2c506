"""Training objectives, and what they are given."""

from toolkit.losses.divergences import KDConfig, distillation_loss
from toolkit.models.reference import ReferenceCache
from toolkit.models.teacher_cache import TeacherCache
from toolkit.tasks.answers import AnswerConfig, Answers
from toolkit.tasks.causal_lm import CausalLM
from toolkit.tasks.classification import Classification
from toolkit.tasks.distillation import Distillation
from toolkit.tasks.dpo import DPO, DPOConfig
from toolkit.tasks.scoring import LossConfig
from toolkit.tasks.seq2seq import GenerateConfig, Seq2Seq

__all__ = [
    "DPO",
    "AnswerConfig",
    "Answers",
    "CausalLM",
    "Classification",
    "DPOConfig",
    "Distillation",
    "GenerateConfig",
    "KDConfig",
    "LossConfig",
    "ReferenceCache",
    "Seq2Seq",
    "TeacherCache",
    "distillation_loss",
]
