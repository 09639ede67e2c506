"""Load or build transformers models and their tokenizers, sample from them, and export them."""

from toolkit.data.any_tokenizer import as_tokenizer
from toolkit.models.config import ModelConfig
from toolkit.models.export import Export
from toolkit.models.loading import load_model
from toolkit.models.lora import LoraConfig, add_lora
from toolkit.models.sampling import Sample, sample
from toolkit.models.students import StudentConfig, load_student
from toolkit.models.teachers import TeacherConfig, head_labels, load_teacher
from toolkit.models.tokenizers import load_tokenizer, token_bytes

__all__ = [
    "Export",
    "LoraConfig",
    "ModelConfig",
    "Sample",
    "StudentConfig",
    "TeacherConfig",
    "add_lora",
    "as_tokenizer",
    "head_labels",
    "load_model",
    "load_student",
    "load_teacher",
    "load_tokenizer",
    "sample",
    "token_bytes",
]
