"""An optimizer with `train()` and `eval()`, such as a schedule-free one, scores other weights than it trains.

Going there and back rounds, so the training weights wait in its state, where a checkpoint finds them too.
"""

from typing import Protocol, runtime_checkable

import torch
from torch.optim import Optimizer

_TRAINING_WEIGHTS = "training_weights"


@runtime_checkable
class _HasModes(Protocol):
    def train(self) -> None: ...

    def eval(self) -> None: ...


@torch.no_grad()
def use_evaluation_weights(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _HasModes):
        for parameter, state in optimizer.state.items():
            if state and _TRAINING_WEIGHTS not in state:
                state[_TRAINING_WEIGHTS] = parameter.detach().clone()
        optimizer.eval()


@torch.no_grad()
def use_training_weights(optimizer: Optimizer) -> None:
    if isinstance(optimizer, _HasModes):
        optimizer.train()
        for parameter, state in optimizer.state.items():
            if _TRAINING_WEIGHTS in state:
                parameter.copy_(state.pop(_TRAINING_WEIGHTS))
