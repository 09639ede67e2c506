"""Run a model forward, on any layout and precision."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from accelerate import Accelerator
from torch import nn

from toolkit.distributed.advice import Advice
from toolkit.distributed.layout import Layout, ParallelConfig
from toolkit.distributed.precision import precision_in_use
from toolkit.distributed.stages import Root, Stages, place
from toolkit.distributed.weightless import with_made_up_weights
from toolkit.model_info import whole_model

T = TypeVar("T")
Result = TypeVar("Result")


class Runner:
    """Freezes `model`, and runs it without gradients or dropout: a teacher, or a reference. It needs no Trainer.

    Under FSDP2 the model is sharded, unless `shard` is false. Its precision is by default that of the last Engine.
    """

    compiled = False

    def __init__(
        self,
        model: nn.Module,
        *,
        precision: str | None = None,
        parallel: ParallelConfig | None = None,
        shard: bool = True,
        accelerator: Accelerator | None = None,
        _layout: Layout | None = None,
    ) -> None:
        if precision is None and accelerator is None:
            precision = precision_in_use()
        layout = _layout or Layout(parallel, precision, accelerator)
        root = Root(model.eval().requires_grad_(False), {}, layout.accelerator)
        self._place(root, layout, Stages(trained=False, shard=shard))

    def _adopt(self, root: Root, layout: Layout, stages: Stages) -> None:
        self.model: Any = root.model
        self.layout, self.accelerator, self.world = layout, layout.accelerator, layout.world
        self.device, self.dtype, self.splits_weights = layout.device, layout.dtype, layout.splits_weights
        self.data_rank, self.data_size = layout.mesh.data_rank, layout.mesh.data_size
        self.counts_rows = layout.mesh.counts_rows
        self.sharded = layout.fsdp and stages.shard
        """Whether every rank must run the model's blocks equally often."""
        self.context = layout.mesh.context
        """The processes that divide each row's tokens."""

    def _place(self, root: Root, layout: Layout, stages: Stages) -> None:
        """Put the model on its devices. An Engine calls this in place of the constructor, which would freeze it."""
        self._adopt(root, layout, stages)
        self.advice = Advice(layout.sizes, layout.device.type == "cpu", layout.precision, recompute=stages.recompute)
        self.advice.consider(root.model, stages.trained, stages.shard)
        with self.advice.while_loading():
            self._root, self._wrapped = root, place(root, layout, stages)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass, with autocast and the layout's hooks."""
        return self.run(lambda model: model(*args, **kwargs))

    def run(self, function: Callable[[Any], T]) -> T:
        """`function(model)` in the place of the forward pass: it may call parts of the model, or `generate`."""
        # FSDP2 leaves the outermost unit gathered, so the head is still there when a student's loss needs it.
        with torch.no_grad():
            return self._wrapped(function)

    def reshard(self) -> None:
        """Drop the weights that FSDP2 has gathered."""
        self.layout.reshard(self._root)

    def gather(self, value: T) -> list[T]:
        """One value from each data rank, on every rank. Every rank must call it."""
        return self.layout.mesh.gather_data_ranks(value)

    def combine(self, value: T, merge: Callable[[list[T]], Result]) -> Result:
        """`merge(gather(value))`, worked out by the main process alone. Every rank must call it."""
        return self.layout.mesh.combine_data_ranks(value, merge)


class StandIn(Runner):
    """For checks, where no process holds the model: runs a copy with made-up weights as `runner` would."""

    def __init__(self, runner: Runner) -> None:
        model = with_made_up_weights(whole_model(runner.model), runner.device)
        self._root = self._wrapped = Root(model, {}, runner.accelerator)
        self._adopt(self._root, runner.layout, Stages(trained=False, shard=False))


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
