"""What the start-up checks share: made-up tokens, how far two outputs may differ, and how a check fails."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from toolkit.core.runner import Runner, evaluating

MODEL_ERRORS = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)
"""What a model raises on inputs that it does not take."""


class Fails(Exception):
    """Why a shortcut does not hold."""


def attempt(runner: Runner, check: Callable[..., Any]) -> tuple[Any, str]:
    """A check's result, and why it failed if it did on any rank."""

    def guarded(model: Any) -> tuple[Any, str]:
        try:
            return check(model, tolerance=tolerance_for(runner.dtype)), ""
        except Fails as failure:
            return None, str(failure)
        except MODEL_ERRORS as error:
            first_line = str(error).partition("\n")[0]
            return None, f"trying it raised {type(error).__name__}: {first_line[:120]}"

    with evaluating(runner.model):
        result, reason = runner.run(guarded)
    return result, next(filter(None, runner.gather(reason)), "")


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
