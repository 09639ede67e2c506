"""Load or build transformers models and their tokenizers, and export them."""

from toolkit.models.export import Export, export_checkpoint
from toolkit.models.loading import ModelConfig, load_model
from toolkit.models.tokenizers import load_tokenizer, token_bytes

__all__ = ["Export", "ModelConfig", "export_checkpoint", "load_model", "load_tokenizer", "token_bytes"]
