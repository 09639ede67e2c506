"""What a checkpoint holds: weights and optimizer state by parameter name, and the run's own state.

Its tensors are of four kinds, each with a file for each rank and an index: `weights`, `extra` (the weights of trained
extra modules), `optimizer`, and `state` (all others).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.model_info import reloaded_weights

STATE = "state.json"


def index_name(kind: str) -> str:
    return f"{kind}-index.json"


@dataclass(frozen=True)
class Trained:
    """All that training changes on the devices."""

    model: nn.Module
    extra: Mapping[str, nn.Module]
    optimizer: Optimizer

    @property
    def modules(self) -> list[nn.Module]:
        return [self.model, *self.extra.values()]

    @property
    def extra_module(self) -> nn.Module:
        """The extra modules as one, whose names begin with theirs."""
        return nn.ModuleDict(self.extra)

    def parameter_names(self) -> dict[Tensor, str]:
        """What the optimizer's state is stored under."""
        names: dict[Tensor, str] = {parameter: name for name, parameter in self.model.named_parameters()}
        return names | {parameter: f"extra/{name}" for name, parameter in self.extra_module.named_parameters()}

    def hyperparameters(self) -> list[dict[str, Any]]:
        """Of each of the optimizer's groups."""
        return [
            {key: value for key, value in group.items() if key not in ("params", "param_names") and not callable(value)}
            for group in self.optimizer.param_groups
        ]


def all_weights(model: nn.Module) -> dict[str, Tensor]:
    """The tensors of the model's state, each tied one once."""
    names: dict[Tensor, str] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor):
            names.setdefault(value, name)
    return {name: tensor for tensor, name in names.items()}


def weights(model: nn.Module) -> dict[str, Tensor]:
    """Those that a checkpoint must hold: all but the frozen ones that the model loads again."""
    reloaded = reloaded_weights(model)
    return {name: tensor for name, tensor in all_weights(model).items() if tensor not in reloaded}


def plain_state(model: nn.Module) -> dict[str, Any]:
    """What `get_extra_state` adds to a module's state."""
    return {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)}
