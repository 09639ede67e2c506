"""Compute a task's loss on chosen rows, as exactly as its model allows, and change nothing."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toolkit.core.runner import evaluating
from toolkit.core.task import Loss, Task
from toolkit.distributed.filling import assign
from toolkit.distributed.pieces import local
from toolkit.distributed.world import World
from toolkit.metrics.recorder import Recorder
from toolkit.model_info import reloaded_weights
from toolkit.runtime.dry_run import DryRun
from toolkit.runtime.trial_rows import Group

T = TypeVar("T")

_MOST_FROZEN_BYTES = 2**30  # Of the weights that a loss might move by itself, as a moving average is.
_MOST_PERTURBED_VALUES = 2**26


class ProbeFailed(Exception):
    """Raised on every rank together."""


class Weighed(NamedTuple):
    value: float
    weight: float


class _Way(NamedTuple):
    autocast: bool
    gradients: bool


def agreed(world: World, action: Callable[[], T]) -> T:
    """The action's result, unless it has failed on any rank."""
    results, problem = [], None
    try:
        results.append(action())
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    if problem := world.first_problem(problem):
        raise ProbeFailed(problem)
    return results[0]


class LossProbe(ExitStack):
    """Inside it, layers have no dropout and use no batch statistics. The task still sees `model.training`."""

    def __init__(self, dry_run: DryRun) -> None:
        super().__init__()
        self.dry_run, self.engine, self.task, self.world = dry_run, dry_run.engine, dry_run.task, dry_run.world
        self._task_state = copy.deepcopy(self.task.state_dict())
        self._watch = _Watch()
        # The first that works is kept. Some kernels need autocast, and a gradient penalty needs gradients.
        self._ways = [_Way(autocast=True, gradients=False)]
        if not self.engine.sharded:  # FSDP2 gathers weights in the run's precision, and would start a backward pass.
            self._ways = [_Way(False, False), _Way(True, False), _Way(False, True), _Way(True, True)]

    def __enter__(self) -> "LossProbe":
        modules = self.engine.trained.modules
        self.enter_context(self.dry_run.undone())
        self.enter_context(_put_back(nn.ModuleList(modules)))
        self.enter_context(evaluating(*modules))
        self.enter_context(torch.compiler.set_stance("force_eager"))
        self.engine.model.training = True
        return self

    @property
    def met_half_precision(self) -> bool:
        return self._watch.met_half_precision

    @property
    def met_class_weights(self) -> bool:
        """Whether the loss took a mean that torch divides by the sum of its targets' class weights."""
        return self._watch.met_class_weights

    def perturb(self) -> None:
        """Move the smaller trained weights a little, until the probe ends.

        A loss may be the same for all rows at the start, as DPO's is, and so show no difference.
        """
        parameters = list(nn.ModuleList(self.engine.trained.modules).parameters())
        eighth = sum(each.numel() for each in parameters) // 8  # With its noise, a copy takes a quarter at most.
        generator, room = torch.Generator().manual_seed(0), min(max(eighth, 2**20), _MOST_PERTURBED_VALUES)
        trained = (each for each in parameters if each.requires_grad)
        for parameter in sorted(trained, key=Tensor.numel):
            room -= parameter.numel()
            piece = local(parameter)
            if room > 0 and piece.numel():
                self.callback(piece.copy_, piece.to("cpu", copy=True))
                size = 0.2 * piece.float().square().mean().sqrt().clamp(min=0.05)
                piece.add_(torch.randn(piece.shape, generator=generator).to(piece).mul_(size))

    def groups_by_length(self) -> list[Group]:
        """Those of the dry run that have weight."""
        own = agreed(self.world, lambda: self.dry_run.rows.sizes)
        found = self.world.on_main(lambda: own)
        order = sorted(range(len(found)), key=found.__getitem__)
        return [self.dry_run.rows.groups[number] for number in order if found[number][1]]

    def loss(self, groups: Sequence[Group], draw: int) -> Weighed:
        """Without what the task records as `aux_loss`: a router's loss is that of each micro-batch by design."""
        while True:
            try:
                return agreed(self.world, lambda: self._loss(groups, draw, self._ways[0]))
            except ProbeFailed:
                self._ways.pop(0)
                if not self._ways:
                    raise

    def _loss(self, groups: Sequence[Group], draw: int, way: _Way) -> Weighed:
        self.task.load_state_dict(copy.deepcopy(self._task_state))
        micro_batch, recorder = self.dry_run.rows.collate(groups, step=draw), Recorder()
        weight = float(self.task.weight(micro_batch.batch))
        tried = _Tried(self.task, way, self._watch, self.engine.device)
        executor = replace(self.dry_run.executor, task=tried)
        ((_, loss),) = executor.forward_each(self.dry_run.context, [replace(micro_batch, weight=1.0)], recorder, draw)
        if tried.error:
            raise tried.error
        return Weighed(loss.item() - recorder.compute(recorder.on_host()).get("aux_loss", 0.0), weight)


class _Tried(Task):
    """Computes the loss in one way. An error is kept until the wrappers have finished, or they would stay half done."""

    def __init__(self, task: Task, way: _Way, watch: TorchFunctionMode, device: torch.device) -> None:
        self.task, self.way, self.watch, self.device = task, way, watch, device
        self.error: Exception | None = None

    def to_device(self, batch: Any, device: torch.device) -> Any:
        return self.task.to_device(batch, device)

    def loss(self, model: Any, batch: Any) -> Loss:
        precision = nullcontext() if self.way.autocast else torch.autocast(self.device.type, enabled=False)
        try:
            with precision, torch.set_grad_enabled(self.way.gradients), self.watch:
                return self.task.loss(model, batch)
        except Exception as error:
            self.error = error
            return torch.zeros((), device=self.device)


class _Watch(TorchFunctionMode):
    """Notes how a loss is computed."""

    met_half_precision = False  # The run's precision does not tell: a base or a teacher may have its own.
    met_class_weights = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and result.dtype in (torch.bfloat16, torch.float16):
            self.met_half_precision = True
        if func in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean" and kwargs["weight"] is not None:
            self.met_class_weights |= not args[1].is_floating_point() and len(kwargs["weight"].unique()) > 1
        return result


@contextmanager
def _put_back(model: nn.Module) -> Iterator[None]:
    """What a forward pass may change by itself: buffers, in place or by assignment, and frozen weights."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    reloaded = reloaded_weights(model)
    frozen = [local(each) for each in model.parameters() if not each.requires_grad and each not in reloaded]
    if sum(each.nbytes for each in frozen) > _MOST_FROZEN_BYTES:
        frozen = []
    copies = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in (*buffers.values(), *frozen)]
    try:
        yield
    finally:
        for tensor, before in copies:
            tensor.detach().copy_(before)
        for name, buffer in buffers.items():
            assign(model, name, buffer)
