"""Build an optimizer by name, with its parameter groups."""

import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from toolkit.console import log
from toolkit.distributed.features import Feature, require
from toolkit.errors import UsageError
from toolkit.model_info import is_staged, whole_model
from toolkit.optim import lookup
from toolkit.optim.adamw8bit import AdamW8Bit, require_torchao
from toolkit.optim.muon import Muon, hidden_matrices
from toolkit.settings import Settings, setting

_TRANSFORMERS_ADAFACTOR = "transformers.optimization.Adafactor"  # By name, to spare importing transformers.


@dataclass
class OptimConfig(Settings):
    """Which optimizer to use, with its learning rate, weight decay and gradient clipping."""

    name: str | None = None
    """A torch.optim class in any letter case, an import path, muon (Muon with AdamW), or adamw8bit (AdamW with its
    state in 8 bits). Unset: adamw."""
    lr: float | None = setting(None, minimum=0)
    """Peak learning rate. Unset: the recipe's choice, or else the optimizer's own."""
    weight_decay: float | None = setting(None, minimum=0)
    """Weight decay; norms and biases get none. Unset: the optimizer's own."""
    max_grad_norm: float = setting(1.0, minimum=0)
    """Clip gradients to this total norm; 0 turns clipping off."""
    args: dict[str, Any] = setting(dict)
    """The optimizer's own arguments, one flag each: --optim.args.eps 1e-6."""


def _find(name: str) -> Any:
    known = {**lookup.subclasses(torch.optim, Optimizer), "Muon": Muon, "adamw8bit": AdamW8Bit}
    factory = lookup.find("--optim.name", name, known)
    if not (isinstance(factory, type) and issubclass(factory, Optimizer)):
        raise UsageError(f"--optim.name {name} is not an optimizer class. Name one, such as adamw.")
    return Muon if factory is torch.optim.Muon else factory


def takes_argument(name: str, argument: Any) -> bool:
    return lookup.takes(_find(name), argument)


def resolve_optimizer(config: OptimConfig) -> tuple[Any, dict[str, Any]]:
    """The optimizer's class and arguments, checked without a model."""
    factory = _find(config.name or "adamw")
    refuse_closure(factory)
    if factory is AdamW8Bit:
        require_torchao()
    arguments = {name: tuple(value) if isinstance(value, list) else value for name, value in config.args.items()}
    for name, value in (("lr", config.lr), ("weight_decay", config.weight_decay)):
        if name in arguments:
            raise UsageError(f"--optim.args.{name} has a flag of its own. Use --optim.{name}.")
        if not lookup.takes(factory, name):
            if value:
                raise UsageError(f"{factory.__name__} has no {name}. Set --optim.{name} 0, or choose another.")
        elif value is not None:
            arguments[name] = value
    lookup.check_arguments("optim", factory, arguments)
    return factory, lookup.typed_arguments("optim", factory, arguments)


def refuse_closure(cls: type[Optimizer]) -> None:
    closure = inspect.signature(cls.step).parameters.get("closure")
    if closure and closure.default is closure.empty:
        raise UsageError(
            f"{cls.__name__} needs a closure that computes the loss again, which this loop does not offer. "
            "Choose another --optim.name, such as adamw."
        )


def _refuse_sharded_adafactor(cls: type[Optimizer], model: nn.Module) -> None:
    is_known = cls is torch.optim.Adafactor or f"{cls.__module__}.{cls.__name__}" == _TRANSFORMERS_ADAFACTOR
    for parameter in model.parameters() if is_known else ():
        if isinstance(parameter, DTensor) and parameter.ndim > 1 and parameter.requires_grad:
            require(["tensor" if "tp" in (parameter.device_mesh.mesh_dim_names or ()) else "fsdp"], [Feature.ADAFACTOR])


def build_optimizer(model: nn.Module, config: OptimConfig, extra: Iterable[nn.Module] = ()) -> Optimizer:
    """The configured optimizer over the trainable parameters of the model and `extra`, fused where torch can."""
    factory, arguments = resolve_optimizer(config)
    extra = list(extra)
    _refuse_sharded_adafactor(factory, nn.ModuleList([model, *extra]))
    groups = _groups(model, extra, issubclass(factory, Muon))
    # A pipeline's stage keeps the whole model's groups, so that a checkpoint has the same on every layout.
    wanted = _groups(whole_model(model), extra, issubclass(factory, Muon)) if is_staged(model) else groups
    filled = [{**group, "name": name} for name, group in groups.items() if wanted[name]["params"]]
    if not filled:
        raise UsageError("The model has no trainable parameters. Set requires_grad on those that should learn.")

    if issubclass(factory, Muon) and not wanted["muon"]["params"]:
        log.warning("The model has no trainable hidden matrix, so muon is plain AdamW here.")
    fusable = all(p.is_floating_point() for group in filled for p in group["params"])
    if factory in (torch.optim.AdamW, torch.optim.Adam, Muon) and fusable and "foreach" not in arguments:
        arguments.setdefault("fused", True)
    return lookup.construct("optim", factory, filled, arguments)


def _groups(model: nn.Module, extra: list[nn.Module], for_muon: bool) -> dict[str, dict[str, Any]]:
    modules, matrices = nn.ModuleList([model, *extra]), hidden_matrices(model) if for_muon else set()
    in_norms = {p for module in modules.modules() if "Norm" in type(module).__name__ for p in module.parameters(False)}
    groups: dict[str, dict[str, Any]] = {
        "muon": {"params": [], "muon": True},
        "decay": {"params": []},
        "no_decay": {"params": [], "weight_decay": 0.0},
    }
    for name, parameter in modules.named_parameters():
        if parameter.requires_grad:
            exempt = parameter.ndim < 2 or parameter in in_norms or name.endswith("bias")
            groups["no_decay" if exempt else "muon" if parameter in matrices else "decay"]["params"].append(parameter)
    return groups
