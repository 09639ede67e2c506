"""Run a step's passes through a model's stages, on torch's schedules.

Those want one shape, and enough passes. Here only what is sent between stages is padded, and the passes that make up
the number compute nothing.

Every process of a pipeline takes part in the same calls in the same order: the schedule's sends and receives, then the
sums of shared gradients, then the losses' broadcast. Within a stage, peers run the same schedule.
"""

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from toolkit.distributed.cuts import Cuts
from toolkit.distributed.mesh import Mesh
from toolkit.distributed.pieces import local
from toolkit.distributed.team import Team, point_to_point

Schedule = Literal["1f1b", "interleaved"]
Pass = Callable[[int, int, Tensor | None], Tensor]
"""Of a stage's number, a pass's, and what the stage has received. Gives what it hands on, or the loss."""

STAGES_PER_RANK: dict[Schedule, int] = {"1f1b": 1, "interleaved": 2}


class Shape(NamedTuple):
    """What a schedule is built for."""

    passes: int
    tokens: int
    """The room for them in what a stage sends."""
    trains: bool


@dataclass
class _Work:
    run: Pass | None = None
    passes: int = 0


class _Stage(nn.Module):
    """It hides the model from torch's stage, which would have FSDP2 keep weights and gradients unsharded."""

    def __init__(self, index: int, output: Tensor, work: _Work) -> None:
        super().__init__()
        self.index, self.work, self.size, self.dtype = index, work, output.numel(), output.dtype

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        if self.work.run is None or int(number) >= self.work.passes:
            nothing = received.new_zeros(self.size, dtype=self.dtype, requires_grad=torch.is_grad_enabled())
            return nothing + 0 * received[0].to(self.dtype)
        output = self.work.run(self.index, int(number), received if self.index else None).flatten().to(self.dtype)
        if len(output) > self.size:  # Padding would cut it.
            raise ValueError(f"a stage hands on {len(output)} values, and there is room for {self.size}")
        return F.pad(output, (0, self.size - len(output)))


class Pipeline:
    """This process's part. `dtype` is that of the states between blocks. Every process makes the same calls."""

    def __init__(self, mesh: Mesh, model: nn.Module, cuts: Cuts, dtype: torch.dtype) -> None:
        self.cuts, self.team, self._dtype, self._device = cuts, mesh.team("pipeline"), dtype, mesh.world.device
        point_to_point.add(self.team.name)
        ranks, rank = self.team.size, self.team.member
        self.stages, self._peers = cuts.stages_of(rank, ranks), mesh.peers
        self._work = _Work()
        self._schedule: Any = None
        self.shape: Shape | None = None

        held = dict(model.named_parameters())
        holders = {name: cuts.holders(name, ranks) for name in cuts.users}
        self._shared = {name: held.get(name) for name in holders if len(holders[name]) > 1}
        ends = mesh.team("pipeline", only=(0, ranks - 1)) if self._shared and ranks > 2 else self.team
        self._sharers = {name: self.team if len(holders[name]) == ranks else ends for name in self._shared}
        mesh.copies = [each for name, each in self._shared.items() if each is not None and rank > min(holders[name])]
        # NCCL connects a group in its first call, which needs every member. A schedule's first has only two.
        self.team.add_up(torch.zeros(1, device=self._device))

    @property
    def is_last(self) -> bool:
        return self.team.member == self.team.size - 1

    def run(self, run_pass: Pass, passes: int, tokens: int) -> None:
        """Forward, and backward where gradients are on. No pass hands on the states of more than so many `tokens`."""
        shape, self._work.run, self._work.passes = self._fit(passes, tokens), run_pass, passes
        unused = torch.zeros(shape.passes, device=self._device)
        try:
            self._schedule.step(
                *([] if self.team.member else [unused]),
                target=unused if self.is_last and shape.trains else None,
                number=torch.arange(shape.passes),
                return_outputs=False,
            )
        except RuntimeError as error:
            self.shape = None
            raise error.__cause__ or error from None  # torch wraps whatever a stage raises.
        finally:
            self._work.run = None
        if shape.trains:
            self._add_shared_gradients()

    def from_last(self, values: Tensor) -> Tensor:
        """The last stage's, on every stage."""
        self.team.broadcast(values, self.team.size - 1)
        return values

    def _fit(self, passes: int, tokens: int) -> Shape:
        """A schedule is kept while it serves, since a new one makes the host wait for the device."""
        ranks, kept = self.team.size, self.shape
        passes = ranks * math.ceil(passes / ranks) if len(self.stages) > 1 else max(passes, ranks)
        wanted = Shape(passes, tokens, torch.is_grad_enabled())
        if kept and kept._replace(tokens=tokens) == wanted and tokens <= kept.tokens <= 2 * tokens:
            return kept
        self._schedule = None  # Its buffers go before the next one's come.
        self._schedule, self.shape = self._build(wanted), wanted
        return wanted

    def _build(self, shape: Shape) -> Any:
        from torch.distributed import pipelining

        # It would print the whole schedule beside any error.
        logging.getLogger(pipelining.schedules.__name__).setLevel(logging.CRITICAL)
        states = torch.empty(shape.tokens * self.cuts.width, dtype=self._dtype, device="meta", requires_grad=True)
        stages = []
        for index in self.stages:
            received = states if index else torch.empty(1, device="meta")
            output = states if index < self.cuts.count - 1 else torch.empty(1, device="meta", requires_grad=True)
            module, place = _Stage(index, output, self._work), (index, self.cuts.count, self._device)
            stages.append(pipelining.PipelineStage(module, *place, received, output, group=self.team.group))
        loss = (lambda output, unused: output.sum()) if shape.trains else None
        if len(stages) == 1:
            return pipelining.Schedule1F1B(stages[0], shape.passes, loss, scale_grads=False)
        return pipelining.ScheduleInterleaved1F1B(list(stages), shape.passes, loss, scale_grads=False)

    def _add_shared_gradients(self) -> None:
        """Of a weight that several stages hold, such as a tied embedding. Only the first keeps the sum, for now."""
        for parameter, sharers in self._shared_with_gradients():
            sharers.add_to_first(local(parameter.grad))
            if sharers.member:
                parameter.grad = None

    def copy_shared_gradients(self) -> None:
        """The copies then take the same update, whatever a hook has done to the gradient."""
        for parameter, sharers in self._shared_with_gradients():
            sharers.broadcast(local(parameter.grad), 0)

    def _shared_with_gradients(self) -> Iterator[tuple[Any, Team]]:
        """This stage's shared weights that have a gradient on any stage, and so from now on here too."""
        if not self._shared:
            return
        has_gradient = [each is not None and each.grad is not None for each in self._shared.values()]
        counts = self._peers.add_up(torch.tensor(has_gradient, dtype=torch.int32))
        for (name, parameter), count in zip(self._shared.items(), counts.tolist(), strict=True):
            if count and parameter is not None:
                parameter.grad = _gradient_like(parameter)
                yield parameter, self._sharers[name]


def _gradient_like(parameter: Any) -> Tensor:
    """Divided as the weight is. Under tensor parallel, an embedding's comes whole."""
    if parameter.grad is None:
        return torch.zeros_like(parameter)
    if isinstance(parameter, DTensor):
        return parameter.grad.redistribute(placements=parameter.placements)
    return parameter.grad
