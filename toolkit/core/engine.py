"""One update: forward, backward, clipping and the optimizer's step, on any layout and precision."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple, TypeVar
from weakref import WeakMethod

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.checkpoint.contents import Trained
from toolkit.checkpoint.save_state import EngineState, join_save_state
from toolkit.core.frozen import FrozenWeights
from toolkit.core.runner import Runner, evaluating
from toolkit.devices import send
from toolkit.distributed import launcher
from toolkit.distributed.blocks import Recompute
from toolkit.distributed.deferred import sampled_digest
from toolkit.distributed.layout import Layout, ParallelConfig
from toolkit.distributed.pieces import local
from toolkit.distributed.stages import Cut, Root, Split, Stages
from toolkit.errors import UsageError
from toolkit.optim import modes
from toolkit.optim.adopting import follow_parameters, refuse_left_out
from toolkit.optim.muon import Muon
from toolkit.settings import SettingError, convert

T = TypeVar("T")


@dataclass(frozen=True)
class ExtraModule:
    """A module beside the model. It is never exported."""

    module: nn.Module
    _: KW_ONLY
    trained: bool
    """A trained one is in the optimizer and in checkpoints. Any other is frozen, has no dropout and is never saved."""
    shard: bool = True
    """Whether FSDP2 shards a frozen one."""


class StepStats(NamedTuple):
    """The step's one read from the device. The same on every rank."""

    loss: float
    grad_norm: float
    loss_scale: float
    weight: float
    tokens: int

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def overflow(self) -> bool:
        """fp16 gradients that were too large for the loss scale, which a lower scale will mend."""
        return self.loss_scale > 1 and math.isfinite(self.loss) and not math.isfinite(self.grad_norm)


class Engine(Runner):
    """Trains `model` in place, for people who write their own loop.

    `optimizer` may be a function of the model, called once that is on its devices. `scheduler` is anything with
    `step()`. Each of `handlers` is called with the model after backward and before clipping. Tensor parallel needs
    `split`, such as a task's. `accelerator.save_state` and `load_state` carry all that it trains.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Callable[[nn.Module], Optimizer],
        *,
        scheduler: Any = None,
        max_grad_norm: float = 0.0,
        handlers: Sequence[Callable[[nn.Module], None]] = (),
        precision: str | None = None,
        compile: bool = False,
        activation_checkpointing: Recompute = False,
        parallel: ParallelConfig | None = None,
        split: Split | None = None,
        accelerator: Accelerator | None = None,
        extra_modules: Mapping[str, ExtraModule] | None = None,
        _cut: Cut | None = None,
    ) -> None:
        self.max_grad_norm, self.handlers = max_grad_norm, list(handlers)
        self.recomputes: Recompute = _checked(activation_checkpointing) or launcher.asks_to_recompute()
        self.compiled = compile or (launcher.asks_to_compile() and accelerator is None)
        layout, extra_modules = Layout(parallel, precision, accelerator), extra_modules or {}
        if layout.splits_layers and split is None:
            raise UsageError("Tensor parallel needs split=, a function of the model and a mesh, such as Task.split.")
        _check_extra_modules(extra_modules, model, layout.splits_weights)
        extra = trained_modules(extra_modules)
        self.frozen = {name: each.module for name, each in extra_modules.items() if not each.trained}
        self.first_weights = layout.world.on_main(lambda: _digests(model, self.frozen)) if self.frozen else {}
        """Where there are frozen modules, a digest of each by its name, and of the model under an empty one."""
        root = Root(model, extra, layout.accelerator)
        names = {parameter: name for name, parameter in root.named_parameters()}  # Placing makes new parameters.
        self._place(root, layout, Stages(True, _cut, split, recompute=self.recomputes, compile=self.compiled))
        self._runners: dict[nn.Module, Runner] = {}
        for name, module in self.frozen.items():
            self.add_frozen(module, extra_modules[name].shard)

        self.optimizer_was_passed = isinstance(optimizer, Optimizer)
        if isinstance(optimizer, Optimizer):
            follow_parameters(optimizer, root, names, self.layout.splits_weights)
            self.optimizer = optimizer
        else:
            self.optimizer = optimizer(model)
        refuse_left_out(self.optimizer, extra)
        self._frozen_weights = FrozenWeights(root, has_peers=layout.world.size > 1)
        self.advice.optimizer = type(self.optimizer).__name__
        if isinstance(self.optimizer, Muon):
            self.optimizer.team = layout.mesh.neighbours
        if self.layout.splits_layers:  # Split and whole parameters cannot share one kernel launch.
            for group in self.optimizer.param_groups:
                group.update(dict.fromkeys(group.keys() & {"fused", "foreach"}, False))
        self.trained = Trained(model, extra, self.optimizer)
        self._state = EngineState(self.trained, scheduler, layout.mesh, self.splits_weights, WeakMethod(self.discard))
        join_save_state(self.accelerator, self._state)

        self._widest = torch.float32 if self.device.type == "mps" else torch.float64
        persistent = self._root.state_dict().keys()
        self._buffer_names = [name for name, _ in self._root.named_buffers() if name in persistent]
        self._buffers_before: dict[str, Tensor] | None = None
        self._losses: list[Tensor] = []
        self._is_inferring = False

    @property
    def scheduler(self) -> Any:
        return self._state.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self._state.scheduler = scheduler

    # Forward

    def run(self, function: Callable[[Any], T]) -> T:
        """`function(model)` in the place of the forward pass: it may call parts of the model, or `generate`."""
        if torch.is_grad_enabled() and self._buffers_before is None:
            self._frozen_weights.refuse_unfrozen(self.optimizer)
            self.use_training_weights()
            self._buffers_before = {name: self._root.get_buffer(name).clone() for name in self._buffer_names}
        result = self._wrapped(function)
        if not torch.is_grad_enabled():
            self.reshard()
        return result

    def infer(self, function: Callable[[Any], T]) -> T:
        """`run` with no gradients and no dropout. It goes past DDP, so only a `sharded` model needs the other ranks."""
        if self._is_inferring:  # The wrappers cannot be entered twice.
            return function(self.model)
        self._is_inferring = True
        try:
            with evaluating(*self.trained.modules):
                return self._root(function)
        finally:
            self._is_inferring = False
            self.reshard()

    def share_buffers(self) -> None:
        """Give every rank the main process's batch statistics, which are those that a checkpoint has."""
        for name in self._buffer_names if self.world.size > 1 else ():
            buffer = self._root.get_buffer(name)
            buffer.copy_(self.world.broadcast(buffer, buffer.dtype))

    def add_frozen(self, module: nn.Module, shard: bool = True) -> Runner:
        """Place a module beside the model, unless it is there already. Every rank must call this."""
        if module not in self._runners:
            self._runners[module] = Runner(module, shard=shard, _layout=self.layout)
        return self._runners[module]

    def runner(self, module: nn.Module) -> Runner:
        """That of a frozen extra module."""
        if module not in self._runners:
            raise UsageError(f"This {type(module).__name__} was not placed on the devices. Name it in extra_modules.")
        return self._runners[module]

    def use_evaluation_weights(self) -> None:
        modes.use_evaluation_weights(self.optimizer)

    def use_training_weights(self) -> None:
        modes.use_training_weights(self.optimizer)

    # Backward

    def accumulating(self) -> AbstractContextManager[Any]:
        """Wrap each forward and backward pass of a step but the last, so that DDP synchronises only once."""
        return self.layout.no_sync(self._wrapped)

    def backward(self, tensor: Tensor, gradient: Tensor | None = None) -> None:
        """Add to the gradients, which are averaged over data ranks. Nothing is rescaled for accumulation."""
        launcher.refuse_accumulation(self.accelerator.gradient_accumulation_steps)  # A later Accelerator may set it.
        self.count_loss(tensor)
        self.accelerator.backward(tensor, gradient=gradient)

    def count_loss(self, loss: Tensor) -> None:
        self._losses.append(loss.detach().sum(dtype=self._widest))

    def scaled(self, loss: Tensor) -> Tensor:
        # For whatever calls backward by itself. It must `count_loss` too, on every process that shares the rows.
        return self.accelerator.scaler.scale(loss) if self.accelerator.scaler else loss

    def finalize_gradients(self, weight: float = 0.0, tokens: float = 0.0) -> StepStats:
        """Unscale them and run the handlers. Then read the loss and the norm, and add up the ranks' counts."""
        self.layout.finish_gradients(self._parameters())
        loss_scale = torch.ones((), device=self.device)
        if self._losses or self._gradients():  # A process whose weights are all frozen keeps in step with the others.
            if self.accelerator.scaler:
                loss_scale = self.accelerator.scaler.scale(loss_scale)
                self._scale_gradients(loss_scale.reciprocal())
            for handler in self.handlers:
                handler(self.model)
            self.layout.copy_shared_gradients()
        # The mean over processes, as for the gradients. Tensor-parallel peers have the same loss.
        own_loss = sum(self._losses, self.tensor(0.0)) / self.world.size
        own = torch.stack([own_loss, self.squares(self._gradients()), *self.tensor([weight, tokens])])
        loss, squares, weight, tokens, scale = torch.cat([self.sum(own), loss_scale.to(self._widest)[None]]).tolist()
        return StepStats(loss, math.sqrt(squares), scale, weight, round(tokens))

    # The update

    def step(self) -> tuple[bool, float]:
        """Update unless the loss or a gradient is not finite. Returns (updated, gradient norm before clipping)."""
        stats = self.finalize_gradients()
        if stats.finite:
            self.update(stats)
        else:
            self.skip(stats)
        return stats.finite, stats.grad_norm

    def update(self, stats: StepStats) -> None:
        """Clip, take the optimizer's step and advance the schedules."""
        self._update_loss_scale(stats)
        if (factor := self.clipping(stats.grad_norm)) < 1:
            self._scale_gradients(factor)
        self.optimizer.step()
        if self.scheduler:
            self.scheduler.step()
        self._buffers_before = None
        self.discard()

    def skip(self, stats: StepStats) -> None:
        """Leave everything but the loss scale as it was before the step."""
        self._update_loss_scale(stats)
        self.discard()

    def discard(self) -> None:
        """Forget the passes since the last step, and what they did to buffers such as batch statistics."""
        for name, before in (self._buffers_before or {}).items():
            self._root.get_buffer(name).copy_(before)
        self._buffers_before, self._losses = None, []
        self._root.zero_grad()
        self.optimizer.zero_grad()

    def _update_loss_scale(self, stats: StepStats) -> None:
        """The scaler would judge by this rank's pieces alone. It is shown the whole norm, so that all scales agree."""
        if self.accelerator.scaler and self._losses and math.isfinite(stats.loss):
            holder = torch.zeros((), device=self.device)
            holder.grad = torch.full_like(holder, 0.0 if math.isfinite(stats.grad_norm) else math.inf)
            self.accelerator.scaler.unscale_(torch.optim.SGD([holder]))
            self.accelerator.scaler.update()

    # Norms

    def clipping(self, grad_norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        return self.max_grad_norm / (grad_norm + 1e-6) if 0 < self.max_grad_norm < grad_norm else 1.0

    def weights_are_finite(self) -> bool:
        return bool(self.sum(self.squares(self._parameters())).isfinite())

    @torch.no_grad()
    def squares(self, tensors: list[Tensor]) -> Tensor:
        """This rank's part of the squared norm: each piece is counted by one rank only."""
        pieces = [t.coalesce().values() if t.is_sparse else local(t) for t in tensors if self.layout.mesh.owns(t)]
        if not pieces:
            return self.tensor(0.0)
        return torch.stack(torch._foreach_norm(pieces)).to(self._widest).square().sum()

    def sum(self, values: Tensor) -> Tensor:
        """Add up over all ranks, on the device and in place."""
        return self.layout.mesh.sum(values)

    def tensor(self, values: float | Sequence[float]) -> Tensor:
        """Host numbers on the device, without waiting for it."""
        return send(torch.tensor(values, dtype=self._widest), self.device)

    def _scale_gradients(self, factor: Any) -> None:
        if gradients := self._gradients():
            torch._foreach_mul_([local(gradient) for gradient in gradients], factor)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _gradients(self) -> list[Tensor]:
        return [parameter.grad for parameter in self._parameters() if parameter.grad is not None]


def trained_modules(extra: Mapping[str, ExtraModule]) -> dict[str, nn.Module]:
    return {name: each.module for name, each in extra.items() if each.trained}


def _checked(activation_checkpointing: object) -> Recompute:
    try:
        return convert(activation_checkpointing or False, Recompute)
    except SettingError as error:
        raise UsageError(f"activation_checkpointing {error.problem}") from None


def _check_extra_modules(extra: Mapping[str, ExtraModule], model: nn.Module, splits_weights: bool) -> None:
    taken = set(model.parameters())
    for name, each in extra.items():
        if not isinstance(each, ExtraModule) or not name.isidentifier():
            raise UsageError('extra_modules maps plain names to modules: {"head": ExtraModule(head, trained=True)}.')
        shared = taken.intersection(each.module.parameters())
        if any(splits_weights or parameter.requires_grad for parameter in shared):  # Frozen and whole, they may be.
            raise UsageError(
                f"The extra module {name!r} shares weights with the model or another module. Give it a copy.deepcopy."
            )
        taken.update(each.module.parameters())


def _digests(model: nn.Module, frozen: Mapping[str, nn.Module]) -> dict[str, str | None]:
    return {name: sampled_digest(module) for name, module in {"": model, **frozen}.items()}
