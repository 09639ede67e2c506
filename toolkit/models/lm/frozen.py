"""A model that only answers."""

from collections.abc import Callable
from typing import Any, Protocol

import torch

from toolkit.distributed.layout import Layout
from toolkit.distributed.stages import Root


class Runner(Protocol):
    """An Engine, or a frozen model."""

    @property
    def model(self) -> Any: ...

    @property
    def layout(self) -> Layout: ...

    @property
    def compiled(self) -> bool: ...

    def run(self, function: Callable[[Any], Any]) -> Any: ...


class Frozen:
    compiled = False

    def __init__(self, model: Any, layout: Layout, shard: bool) -> None:
        self.model, self.layout = model.eval().requires_grad_(False), layout
        if layout.fsdp and shard:
            self._root = layout.prepare(model)
        else:
            self._root = Root(model.to(layout.device), layout.device, layout.dtype)

    def run(self, function: Callable[[Any], Any]) -> Any:
        # FSDP2 leaves the outermost unit gathered, so the head is still there when the student's loss needs it.
        answers = []
        with torch.no_grad():
            self._root(lambda model: answers.append(function(model)))
        return answers[0]
