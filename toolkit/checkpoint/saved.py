"""Read a checkpoint, on any layout."""

import json
from collections.abc import Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from toolkit import migration
from toolkit.checkpoint import values
from toolkit.checkpoint.contents import STATE, Trained, all_weights, weights
from toolkit.checkpoint.store import read_manifest
from toolkit.checkpoint.tensors import Reader, read_index
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError
from toolkit.model_info import model_info, whole_model
from toolkit.optim.adamw8bit import AdamW8Bit, is_own_state


class Saved:
    """A verified checkpoint, opened for reading."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.manifest = folder, read_manifest(folder)
        self._document = json.loads((folder / STATE).read_bytes())

    def _reader(self, kind: str) -> Reader:
        return Reader(self.folder, read_index(self.folder, self.manifest, kind))

    @cached_property
    def weights(self) -> Reader:
        return self._reader("weights")

    @cached_property
    def _extra(self) -> Reader:
        return self._reader("extra")

    @cached_property
    def _others(self) -> Reader:
        return self._reader("state")

    @cached_property
    def state(self) -> dict[str, Any]:
        return migration.run_state(values.decode(self._document["run"], self._others.read), self.manifest.format)

    def mismatch(self, model: nn.Module) -> str | None:
        """The first difference between the saved weights and the model's, in names or shapes."""
        return _mismatch(self.weights, whole_model(model), may_lack=self.lacking(model))

    def extra_mismatch(self, trained: Trained) -> str | None:
        return _mismatch(self._extra, trained.extra_module, may_lack=set())

    def lacking(self, model: nn.Module) -> set[str]:
        """The weights that the model has gained since."""
        return model_info(model).optional_weights.keys() - self.weights.names()

    def load_trained(self, trained: Trained) -> None:
        self.load_weights(trained.model)
        self.load_extra(trained)
        self.load_optimizer(trained)

    def load_weights(self, model: nn.Module) -> None:
        self._fill(model, self.weights, self._document["model"])
        for name in self.lacking(model) & all_weights(model).keys():
            if model_info(model).optional_weights[name]:
                local(model.get_parameter(name)).zero_()

    def load_extra(self, trained: Trained) -> None:
        self._fill(trained.extra_module, self._extra, self._document.get("extra", {}))

    def _fill(self, module: nn.Module, reader: Reader, plain_state: Mapping[str, Any]) -> None:
        stored = set(reader.names())
        for name, tensor in all_weights(module).items():
            if name in stored:
                reader.fill(name, tensor)
        if plain_state:
            module.load_state_dict(values.decode(plain_state, self._others.read), strict=False)

    def load_optimizer(self, trained: Trained) -> None:
        """Its state for each parameter. The groups' settings stay as they are."""
        optimizer, names, reader = trained.optimizer, trained.parameter_names(), self._reader("optimizer")
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        states = self._document["optimizer"].values()
        if states and any(map(is_own_state, states)) != isinstance(optimizer, AdamW8Bit):
            raise UsageError(f"{self.folder} is of another optimizer. Build the Engine as it was then.")
        optimizer.state.clear()
        if isinstance(optimizer, AdamW8Bit):
            for parameter in parameters:
                if stored := self._document["optimizer"].get(names[parameter]):
                    optimizer.state[parameter] = _filled(reader, stored, optimizer.new_state(parameter))
            return
        state = {}
        for index, parameter in enumerate(parameters):
            if stored := self._document["optimizer"].get(names[parameter]):
                state[index] = values.decode(stored, partial(_moment, reader, parameter))
        groups = optimizer.param_groups
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        optimizer.param_groups = groups  # Whoever holds a group must go on seeing the live one.
        for index, stored in state.items():  # torch has cast all to the parameter's type, which ruins quantised state.
            loaded = optimizer.state[parameters[index]]
            for key, value in stored.items():
                if isinstance(value, Tensor) and isinstance(loaded.get(key), Tensor) and key != "step":
                    loaded[key] = loaded[key] if loaded[key].dtype == value.dtype else value.to(loaded[key].device)


def _filled(reader: Reader, stored: Mapping[str, Any], state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A parameter's state, where the optimizer has said how that is divided."""
    return {key: values.decode(stored[key], partial(reader.fill, target=tensor)) for key, tensor in state.items()}


def _moment(reader: Reader, parameter: Tensor, name: str) -> Tensor:
    """A tensor of a parameter's state, divided as the parameter is."""
    if not reader.shape(name):
        return reader.read(name)
    if reader.shape(name) == parameter.shape:  # Made on the device, so that the host never holds all of them.
        return reader.fill(name, torch.empty_like(parameter, dtype=reader.dtype(name)))
    if not isinstance(parameter, DTensor):
        return reader.read(name)
    return DTensor.from_local(reader.read(name), parameter.device_mesh)  # A factored moment, such as Adafactor's.


def _mismatch(reader: Reader, module: nn.Module, may_lack: set[str]) -> str | None:
    here = {name: tuple(tensor.shape) for name, tensor in all_weights(module).items()}
    there = {name: reader.shape(name) for name in reader.names()}
    needed = [name for name in weights(module) if name not in may_lack]
    for name in (*needed, *there):
        if here.get(name) != there.get(name):
            return f"{name} is {there.get(name, 'absent')} there and {here.get(name, 'absent')} here"
    return None
