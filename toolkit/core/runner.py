"""Run a model forward, on any layout and precision."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(*models: nn.Module) -> Iterator[None]:
    """No gradients and no dropout; afterwards each module has the mode that it had."""
    modes = {module: module.training for model in models for module in model.modules()}
    for model in models:
        model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for model in models:
            model.train(modes[model])  # A model may do more there than set the flag: transformers swaps kernels.
        for module, training in modes.items():
            module.training = training
