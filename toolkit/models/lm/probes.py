"""What the start-up checks share: made-up tokens, and how far two outputs may differ."""

import math
from typing import Any

import torch
from torch import Tensor

MODEL_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)
"""What a model raises on inputs that it does not take."""


def probe_ids(model: Any, length: int, seed: int) -> Tensor:
    """One row for a transformers model."""
    embedding = model.get_input_embeddings().weight
    ids = torch.randint(min(embedding.shape[0], 1000), (1, length), generator=torch.Generator().manual_seed(seed))
    return ids.to(embedding.device)


def relative_error(found: Tensor, expected: Tensor) -> float:
    error = float((found.float() - expected.float()).norm() / expected.float().norm().clamp(min=1e-20))
    return error if math.isfinite(error) else math.inf


def tolerance_for(dtype: torch.dtype) -> float:
    """The relative error that rounding explains."""
    return 1e-3 if dtype == torch.float32 else 0.1
