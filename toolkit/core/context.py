"""What a task may know of the step, and do in it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from toolkit.core.engine import Engine
from toolkit.errors import UsageError

T = TypeVar("T")

_in_loss: ContextVar["StepContext | None"] = ContextVar("context", default=None)


class StepContext:
    """`Task.prepare_step` receives one, and `Task.loss` can ask for it with `StepContext.current()`.

    It has the `step`, the run's `seed`, whether this is `training` or an evaluation, the `model` and its `device`.
    Where the model is `sharded`, every rank must run its blocks equally often. A `trial` only measures memory and
    time, and changes nothing.
    """

    def __init__(self, engine: Engine, step: int, seed: int, training: bool, trial: bool = False) -> None:
        self.step, self.seed, self.training, self.trial = step, seed, training, trial
        self.model, self.device, self.sharded = engine.model, engine.device, engine.sharded
        self._engine = engine

    @staticmethod
    def current() -> "StepContext":
        """That of the loss which is being computed."""
        if (context := _in_loss.get()) is None:
            raise UsageError("StepContext.current() works only inside a task's loss, when a Trainer calls it.")
        return context

    def run(self, module: nn.Module, function: Callable[[Any], T]) -> T:
        """`function(module)` with no gradients and no dropout, for the model or an extra module.

        Inside the loss it serves frozen modules only.
        """
        if module not in self._engine.trained.modules:
            return self._engine.runner(module).run(function)
        if _in_loss.get():
            raise UsageError("Inside the loss, call a trained module directly. context.run serves it in prepare_step.")
        return self._engine.infer(lambda model: function(module))

    def gather(self, value: T) -> list[T]:
        """One value from each data rank, on every rank. Every rank must call it."""
        return self._engine.gather(value)

    def any(self, flag: bool) -> bool:
        """Whether it is set on any rank. Every rank must call it."""
        return self._engine.world.any([flag])[0]


def in_trial() -> bool:
    """Whether the loss that is being computed is a trial's."""
    context = _in_loss.get()
    return context is not None and context.trial


@contextmanager
def computing_loss(context: StepContext) -> Iterator[None]:
    token = _in_loss.set(context)
    try:
        yield
    finally:
        _in_loss.reset(token)
