"""What a checkpoint holds: weights and optimizer state by parameter name, and the run's own state."""

import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from toolkit import migration
from toolkit.checkpoint import values
from toolkit.checkpoint.store import read_manifest
from toolkit.checkpoint.tensors import Reader, Shard, Staging
from toolkit.distributed.pieces import local
from toolkit.model_info import model_info, reloaded_weights

STATE = "state.json"


def weights(model: nn.Module) -> dict[str, Any]:
    """The model's state, each tied tensor once. Frozen weights are left out where the model can load them again."""
    reloaded = reloaded_weights(model)
    seen, found = set(), {}
    for name, value in model.state_dict(keep_vars=True).items():
        if isinstance(value, Tensor) and id(value) not in seen and value not in reloaded:
            seen.add(id(value))
            found[name] = value
    return found


def optional_weights(model: nn.Module) -> dict[str, bool]:
    """The weights that a run may gain on its way, and so a checkpoint may lack. True for those that start at zero."""
    return model_info(model).optional_weights


def hyperparameters(optimizer: Optimizer) -> list[dict[str, Any]]:
    return [
        {key: value for key, value in group.items() if key not in ("params", "param_names") and not callable(value)}
        for group in optimizer.param_groups
    ]


class Snapshot:
    """One rank's part of a checkpoint, taken at once and written later."""

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        state: dict[str, Any],
        owns: Callable[[Tensor], bool],
        staging: Staging | None,
    ) -> None:
        moments: dict[str, Tensor] = {}
        others: dict[str, Tensor] = {}
        by_name = {name: optimizer.state[p] for name, p in model.named_parameters() if optimizer.state.get(p)}
        extra = {name: value for name, value in model.state_dict().items() if not isinstance(value, Tensor)}
        self.document = {
            "run": values.encode(state, others, "run"),
            "model": values.encode(extra, others, "model"),
            "optimizer": values.encode(by_name, moments, "optimizer"),
        }
        self.shards = {
            "weights": Shard(weights(model), owns, staging.take if staging else None),
            "optimizer": Shard(moments, owns, staging.take if staging else None),
            "state": Shard(others, owns, lambda like: torch.empty(like.shape, dtype=like.dtype)),  # Its shapes vary.
        }

    def write(self, folder: Path, rank: int) -> list[Path]:
        paths = [folder / f"{kind}-{rank}.safetensors" for kind in self.shards]
        for path, shard in zip(paths, self.shards.values(), strict=True):
            shard.write(path)
        if rank == 0:
            paths.append(folder / STATE)
            paths[-1].write_text(json.dumps(self.document, allow_nan=False), encoding="utf-8")
        return [path for path in paths if path.exists()]


class Saved:
    """A verified checkpoint, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._document = json.loads((folder / STATE).read_bytes())

    @cached_property
    def weights(self) -> Reader:
        return Reader(self.folder, "weights")

    @cached_property
    def state(self) -> dict[str, Any]:
        read = Reader(self.folder, "state").read
        return migration.run_state(values.decode(self._document["run"], read), read_manifest(self.folder).format)

    def mismatch(self, model: nn.Module) -> str | None:
        """The first difference between the saved weights and the model's, in names or shapes."""
        here = {name: tuple(tensor.shape) for name, tensor in weights(model).items()}
        there = {name: self.weights.shape(name) for name in self.weights.names()}
        for name in self.lacking(model):
            del here[name]
        for name in {**here, **there}:
            if here.get(name) != there.get(name):
                return f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"
        return None

    def lacking(self, model: nn.Module) -> set[str]:
        """The weights that the model has gained since."""
        return optional_weights(model).keys() - self.weights.names()

    def load_weights(self, model: nn.Module) -> None:
        lacking = self.lacking(model)
        for name, tensor in weights(model).items():
            if name not in lacking:
                self.weights.fill(name, tensor)
            elif optional_weights(model)[name]:
                local(tensor).zero_()
        if extra := values.decode(self._document["model"], Reader(self.folder, "state").read):
            model.load_state_dict(extra, strict=False)

    def load_optimizer(self, model: nn.Module, optimizer: Optimizer) -> None:
        reader, names = Reader(self.folder, "optimizer"), {p: name for name, p in model.named_parameters()}
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        optimizer.state.clear()
        state = {}
        for index, parameter in enumerate(parameters):

            def read(name: str, like: Tensor = parameter) -> Tensor:
                if isinstance(like, DTensor) and reader.shape(name) == like.shape:
                    return reader.fill(name, torch.empty_like(like))
                if isinstance(like, DTensor) and reader.shape(name):  # A factored moment, such as Adafactor's.
                    return DTensor.from_local(reader.read(name), like.device_mesh)
                return reader.read(name)

            if names[parameter] in self._document["optimizer"]:
                state[index] = values.decode(self._document["optimizer"][names[parameter]], read)
        groups = optimizer.param_groups
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        optimizer.param_groups = groups  # Whoever holds a group must go on seeing the live one.
