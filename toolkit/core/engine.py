"""One update: forward, backward, clipping and the optimizer's step, on any layout and precision."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, TypeVar

import torch
from accelerate import Accelerator
from torch import Tensor, nn
from torch.optim import Optimizer

from toolkit.console import log
from toolkit.devices import send
from toolkit.distributed import launcher
from toolkit.distributed.blocks import checkpoint_activations, compile_model
from toolkit.distributed.layout import Layout, ParallelConfig, Split
from toolkit.distributed.pieces import local
from toolkit.errors import UsageError
from toolkit.optim.optimizers import refuse_closure

T = TypeVar("T")

_TRAINING_WEIGHTS = "training_weights"


class Reading(NamedTuple):
    """The step's one read from the device. The same on every rank."""

    loss: float
    grad_norm: float
    scale: float
    extra: list[float]

    @property
    def finite(self) -> bool:
        return math.isfinite(self.loss) and math.isfinite(self.grad_norm)

    @property
    def overflow(self) -> bool:
        """fp16 gradients that were too large for the loss scale, which a lower scale will mend."""
        return self.scale > 1 and math.isfinite(self.loss) and not math.isfinite(self.grad_norm)


class Engine:
    """Trains `model` in place, for people who write their own loop.

    `optimizer` may be a function of the model, called once that is on its devices. `scheduler` is anything with
    `step()`. Each of `handlers` is called with the model after backward and before clipping. Tensor parallel needs
    `split`, such as a task's.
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
        activation_checkpointing: bool = False,
        parallel: ParallelConfig | None = None,
        split: Split | None = None,
        accelerator: Accelerator | None = None,
    ) -> None:
        self.model, self.scheduler, self.max_grad_norm, self.handlers = model, scheduler, max_grad_norm, list(handlers)
        self.layout = Layout(parallel, precision, accelerator)
        self.accelerator, self.device = self.layout.accelerator, self.layout.device
        if self.layout.tensor > 1 and split is None:
            raise UsageError("Tensor parallel needs split=, a function of the model and a mesh, such as Task.split.")
        _train_in_fp32(model)
        self.recomputes = activation_checkpointing or launcher.asks_to_recompute()
        self.compiled = compile or (launcher.asks_to_compile() and accelerator is None)
        if self.recomputes:
            checkpoint_activations(model)
        if self.compiled:
            compile_model(model)
        names = {parameter: name for name, parameter in model.named_parameters()}
        self._root = self.layout.prepare(model, split)
        self.optimizer = self._follow(optimizer, names) if isinstance(optimizer, Optimizer) else optimizer(model)
        if self.layout.tensor > 1:  # Split and whole parameters cannot share one kernel launch.
            for group in self.optimizer.param_groups:
                group.update(dict.fromkeys(group.keys() & {"fused", "foreach"}, False))

        self._real = torch.float32 if self.device.type == "mps" else torch.float64
        persistent = model.state_dict().keys()
        self._buffer_names = [name for name, _ in model.named_buffers() if name in persistent]
        self._buffers_before: dict[str, Tensor] | None = None
        self._losses: list[Tensor] = []
        self._has_modes = all(callable(getattr(self.optimizer, mode, None)) for mode in ("train", "eval"))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The model's forward pass, with autocast and the layout's hooks."""
        return self.run(lambda model: model(*args, **kwargs))

    def run(self, function: Callable[[Any], T]) -> T:
        """`function(model)` in the place of the forward pass: it may call parts of the model, or `generate`."""
        if torch.is_grad_enabled() and self._buffers_before is None:
            self.use_training_weights()
            self._buffers_before = {name: self.model.get_buffer(name).clone() for name in self._buffer_names}
        result = self._root(function)
        if not torch.is_grad_enabled():
            self.layout.reshard(self._root)
        return result

    @torch.no_grad()
    def use_evaluation_weights(self) -> None:
        """An optimizer with `train()` and `eval()`, such as a schedule-free one, scores other weights than it trains.

        Going there and back rounds, so the training weights wait in its state, where a checkpoint finds them too.
        """
        if self._has_modes:
            for parameter, state in self.optimizer.state.items():
                if state and _TRAINING_WEIGHTS not in state:
                    state[_TRAINING_WEIGHTS] = parameter.detach().clone()
            self.optimizer.eval()  # type: ignore[attr-defined]

    @torch.no_grad()
    def use_training_weights(self) -> None:
        if self._has_modes:
            self.optimizer.train()  # type: ignore[attr-defined]
            for parameter, state in self.optimizer.state.items():
                if _TRAINING_WEIGHTS in state:
                    parameter.copy_(state.pop(_TRAINING_WEIGHTS))

    def accumulating(self) -> AbstractContextManager[Any]:
        """Wrap each forward and backward pass of a step but the last, so that DDP synchronises only once."""
        return self.layout.defer_sync(self._root)

    def backward(self, tensor: Tensor, gradient: Tensor | None = None) -> None:
        """Add to the gradients, which are averaged over data ranks. Nothing is rescaled for accumulation."""
        self._losses.append(tensor.detach().sum(dtype=self._real))
        scaler = self.accelerator.scaler
        (scaler.scale(tensor) if scaler else tensor).backward(gradient)

    def step(self) -> tuple[bool, float]:
        """Update unless the loss or a gradient is not finite. Returns (updated, gradient norm before clipping)."""
        reading = self.read()
        self.settle(reading, apply=reading.finite)
        return reading.finite, reading.grad_norm

    def read(self, extra: Sequence[float] = ()) -> Reading:
        """Complete the gradients and run the handlers, then read the loss, the norm and the ranks' sums of `extra`."""
        layout, scaler = self.layout, self.accelerator.scaler
        layout.finish_gradients(self._parameters())
        scale = torch.ones((), device=self.device)
        if scaler and (gradients := self._gradients()):
            scale = scaler.scale(scale)
            torch._foreach_mul_(gradients, scale.reciprocal())
        for handler in self.handlers:
            handler(self.model)
        loss = sum(self._losses, self.tensor(0.0)) / layout.world.size
        squares = self.squares([p.grad for p in self._parameters() if p.grad is not None])
        sums = layout.sum(torch.cat([torch.stack([loss, squares]), self.tensor(extra)]))
        loss_value, total, *rest, scale_value = torch.cat([sums, scale.to(self._real)[None]]).tolist()
        return Reading(loss_value, math.sqrt(total), scale_value, rest)

    def settle(self, reading: Reading, apply: bool) -> None:
        """Clip, update and advance the schedules; or leave everything as it was before the step."""
        if self.accelerator.scaler and self._losses and math.isfinite(reading.loss):
            self._adjust_scale(reading.grad_norm)
        if apply:
            if (factor := self.clipping(reading.grad_norm)) < 1:
                torch._foreach_mul_(self._gradients(), factor)
            self.optimizer.step()
            if self.scheduler:
                self.scheduler.step()
            self._buffers_before = None
        self.discard()

    def clipping(self, grad_norm: float) -> float:
        """What gradients of this norm are multiplied by."""
        return self.max_grad_norm / (grad_norm + 1e-6) if 0 < self.max_grad_norm < grad_norm else 1.0

    def discard(self) -> None:
        """Forget the passes since the last step, and what they did to buffers such as batch statistics."""
        for name, before in (self._buffers_before or {}).items():
            self.model.get_buffer(name).copy_(before)
        self._buffers_before, self._losses = None, []
        self.model.zero_grad()
        self.optimizer.zero_grad()

    def weights_are_finite(self) -> bool:
        return bool(self.layout.sum(self.squares(self._parameters())).isfinite())

    def tensor(self, values: Any) -> Tensor:
        """Host numbers on the device, without waiting for it."""
        return send(torch.tensor(values, dtype=self._real), self.device)

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.optimizer.param_groups for parameter in group["params"]]

    def _gradients(self) -> list[Tensor]:
        return [local(parameter.grad) for parameter in self._parameters() if parameter.grad is not None]

    @torch.no_grad()
    def squares(self, tensors: list[Tensor]) -> Tensor:
        """This rank's part of the squared norm: each piece is counted by one rank only."""
        pieces = [t.coalesce().values() if t.is_sparse else local(t) for t in tensors if self.layout.owns(t)]
        if not pieces:
            return self.tensor(0.0)
        return torch.stack(torch._foreach_norm(pieces)).to(self._real).square().sum()

    def _adjust_scale(self, grad_norm: float) -> None:
        """Show the scaler the norm over all ranks in place of this rank's gradients, so that all scales agree."""
        witness = torch.zeros((), device=self.device)
        witness.grad = torch.full_like(witness, 0.0 if math.isfinite(grad_norm) else math.inf)
        self.accelerator.scaler.unscale_(torch.optim.SGD([witness]))
        self.accelerator.scaler.update()

    def _follow(self, optimizer: Optimizer, names: dict[nn.Parameter, str]) -> Optimizer:
        """Point a passed optimizer at the parameters as they are now, moved or sharded."""
        refuse_closure(type(optimizer))
        if self.layout.splits_weights and optimizer.state:
            raise UsageError("An optimizer that already has state cannot follow sharded weights. Use --optim.name.")
        for group in optimizer.param_groups:
            if any(parameter not in names for parameter in group["params"]):
                raise UsageError("The optimizer has parameters that the model lacks. Make them part of the model.")
            group["params"] = [self.model.get_parameter(names[parameter]) for parameter in group["params"]]
        if optimizer.state:
            groups = optimizer.param_groups
            optimizer.load_state_dict(optimizer.state_dict())  # Moves the state to the parameters' device.
            optimizer.param_groups = groups
        return optimizer


def _train_in_fp32(model: nn.Module) -> None:
    halves = [p for p in model.parameters() if p.requires_grad and p.dtype in (torch.bfloat16, torch.float16)]
    if halves:
        log.info("Trainable weights were converted from %s to fp32, where small updates are not lost.", halves[0].dtype)
    for parameter in halves:
        parameter.data = parameter.data.float()
