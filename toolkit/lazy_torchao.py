"""transformers and peft import torchao whenever it is installed, which takes a second and prints warnings.

Neither has a use for it until a model holds its tensors, and by then it has been imported.
"""

import logging
import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

from toolkit.errors import import_extra

_SAVING = "torchao.prototype.safetensors.safetensors_support"


class _StandIn(ModuleType):
    """Other names than `names` come from the real module, and so do all once torchao has been imported."""

    def __init__(self, module: str, names: Mapping[str, object]) -> None:
        super().__init__(module)
        self._names = names

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in self._names and "torchao" not in sys.modules:
            return self._names[name]
        self.leave()
        return getattr(import_module(self.__name__), name)

    def leave(self) -> None:
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]


@contextmanager
def _standing_in(module: str, **names: object) -> Iterator[None]:
    stand_in = _StandIn(module, names)
    if "torchao" not in sys.modules:
        sys.modules.setdefault(module, stand_in)
    try:
        yield
    finally:
        stand_in.leave()


def import_transformers_quantizers() -> None:
    """Before anything else that needs a transformers model does so."""

    def flatten(*arguments: Any) -> Any:
        return import_module(_SAVING).flatten_tensor_state_dict(*arguments)

    with _standing_in(_SAVING, flatten_tensor_state_dict=flatten):
        import_module("transformers.quantizers")


def adding_adapters() -> AbstractContextManager[None]:
    """peft asks of each layer whether its weight is one of torchao's."""
    return _standing_in("torchao.utils", TorchAOBaseTensor=type("TorchAOBaseTensor", (), {}))


def import_torchao(module: str, purpose: str) -> ModuleType:
    """Without its warnings, which are about CUDA kernels and types that the toolkit does not use."""
    disabled = logging.root.manager.disable
    logging.disable(max(disabled, logging.WARNING))
    try:
        return import_extra(module, "adamw8bit", purpose)
    finally:
        logging.disable(disabled)
