"""Muon on a model's hidden matrices and AdamW on the rest, as one optimizer."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from toolkit.devices import has_bf16
from toolkit.distributed.team import Team

BATCH_ELEMENTS = 2**24  # Matrices of one shape are orthogonalised together, up to this many values at a time.


class Muon(torch.optim.AdamW):
    """Groups marked `"muon": True` take orthogonalised momentum steps; the others take AdamW's.

    Muon's step is scaled to the size of AdamW's (0.2 * sqrt(the larger side)), so one learning rate serves both.
    `adamw_lr` gives the other groups their own.
    """

    team = Team()
    """Processes that have the same gradients. An Engine sets it."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        adamw_lr: float | None = None,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        fused: bool | None = None,
    ) -> None:
        if not 0 <= momentum < 1:
            raise ValueError(f"momentum must be from 0 to below 1, not {momentum}")
        super().__init__(params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, fused=fused)
        for group in self.param_groups:
            if group.setdefault("muon", False):
                group.update(momentum=momentum, nesterov=nesterov, ns_steps=ns_steps)
            elif adamw_lr is not None:
                group["lr"] = adamw_lr

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Adam's version expects a step count in every parameter's state.
        torch.optim.Optimizer.__setstate__(self, state)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        groups = self.param_groups
        self.param_groups = [group for group in groups if not group["muon"]]
        try:
            super().step()
        finally:
            self.param_groups = groups
        for group in groups:
            if group["muon"]:
                self._step_matrices([p for p in group["params"] if p.grad is not None], group)

    def _step_matrices(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        """Every member of the team keeps all the momentum. Each orthogonalises a part, and sends it to the others."""
        team = self.team
        for batches in _rounds(parameters, team.size):
            own: Any = None
            for member, batch in batches.items():
                directions = [self._direction(each, group, is_wanted=member == team.member) for each in batch]
                if member == team.member:
                    own = torch.stack(directions)
            if own is not None:
                own = _orthogonalise(own, group["ns_steps"]).contiguous()
            for member, batch in batches.items():
                shape, device = (len(batch), *batch[0].shape), batch[0].device
                updates = own if member == team.member else torch.empty(shape, dtype=torch.bfloat16, device=device)
                team.broadcast(updates, member)
                _apply(batch, updates, group)

    def _direction(self, parameter: Any, group: dict[str, Any], is_wanted: bool) -> Any:
        """Advance the momentum. Returns the whole direction in bf16, or None if it is not wanted here."""
        state, is_split = self.state[parameter], isinstance(parameter, DTensor)
        if not state:
            state["momentum_buffer"] = torch.zeros_like(parameter)
        average = state["momentum_buffer"].lerp_(parameter.grad, 1 - group["momentum"])
        if not (is_wanted or is_split):
            return None
        direction = (parameter.grad.lerp(average, group["momentum"]) if group["nesterov"] else average).bfloat16()
        whole = direction.full_tensor() if is_split else direction  # The member that wants it needs this piece.
        return whole if is_wanted else None


def _apply(parameters: list[Tensor], updates: Any, group: dict[str, Any]) -> None:
    rate = group["lr"] * 0.2 * max(updates.shape[-2:]) ** 0.5
    for parameter, update in zip(parameters, updates, strict=True):
        if isinstance(parameter, DTensor):
            update = distribute_tensor(update, parameter.device_mesh, parameter.placements, src_data_rank=None)
        parameter.mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-rate)


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """Every weight matrix, stacked experts included, but for embeddings and the output head."""
    outer: list[Any] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    head = getattr(model, "get_output_embeddings", lambda: None)()
    outer += [head] if head is not None else [m for m in model.modules() if isinstance(m, nn.Linear)][-1:]
    excluded = {parameter for module in outer for parameter in module.parameters()}
    matrices = {p for name, p in model.named_parameters() if p.ndim == 2 or (p.ndim == 3 and "experts" in name)}
    return set(matrices - excluded)


def _rounds(parameters: list[Tensor], members: int) -> Iterator[dict[int, list[Tensor]]]:
    """In each, a member has at most one batch. Batches of like work share a round, so that none waits long."""
    batches = sorted(_by_shape(parameters, members), key=_work, reverse=True)
    done = [0] * members
    for first in range(0, len(batches), members):
        of_round = dict(zip(sorted(range(members), key=done.__getitem__), batches[first:], strict=False))
        for member, batch in of_round.items():
            done[member] += _work(batch)
        yield of_round


def _by_shape(parameters: list[Tensor], members: int) -> Iterator[list[Tensor]]:
    shapes = defaultdict(list)
    for parameter in parameters:
        shapes[parameter.shape].append(parameter)
    for shape, alike in shapes.items():
        size = max(1, min(BATCH_ELEMENTS // shape.numel(), len(alike) // members))
        yield from (alike[start : start + size] for start in range(0, len(alike), size))


def _work(batch: list[Tensor]) -> int:
    """In proportion to the products of an iteration."""
    *stacked, rows, columns = batch[0].shape
    short, long = sorted((rows, columns))
    return len(batch) * math.prod(stacked) * short**2 * (2 * long + short)


def _orthogonalise(matrices: Tensor, steps: int) -> Tensor:
    """The quintic Newton-Schulz iteration, which pushes every singular value towards 1."""
    tall = matrices.shape[-2] > matrices.shape[-1]
    x = matrices.flatten(0, -3)
    x = x.mT if tall else x
    x = x / x.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    # A bf16 product sums in fp32 and rounds once. Without the hardware for it, doing just that is far quicker.
    wide = torch.bfloat16 if has_bf16(x.device) else torch.float32
    for _ in range(steps):
        x = x.to(wide)
        gram = (x @ x.mT).bfloat16().to(wide)
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315).bfloat16().to(wide)
        x = torch.baddbmm(x, polynomial, x, beta=3.4445).bfloat16()
    return (x.mT if tall else x).reshape(matrices.shape)
