"""Processes that divide some work between them."""

from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor

_groups: WeakValueDictionary[str, dist.ProcessGroup] = WeakValueDictionary()
point_to_point: set[str] = set()
"""The names of the teams whose members send to each other, and so make different numbers of calls."""


class Team(NamedTuple):
    """By default, this process alone. Every member makes the same calls."""

    size: int = 1
    member: int = 0
    """This one's number among them."""
    name: str = ""
    """Of their process group, which compiled code can take only by name. Empty for all processes."""

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Team":
        _groups[group.group_name] = group
        return cls(group.size(), group.rank(), group.group_name)

    @property
    def group(self) -> dist.ProcessGroup | None:
        return _group(self.name)

    def share(self, count: int) -> range:
        """This member's even part of so many things."""
        return range(count * self.member // self.size, count * (self.member + 1) // self.size)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        """In place, from the member of that number."""
        if self.size > 1:
            dist.broadcast(tensor, group=self.group, group_src=source)

    def add_up(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def add_to_first(self, tensor: Tensor) -> None:
        """In place. The other members' values are then of no use."""
        dist.reduce(tensor, group=self.group, group_dst=0)

    def gather(self, value: Any) -> list[Any]:
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def sum(self, tensor: Tensor) -> Tensor:
        """Differentiable: the members' gradients are added up too."""
        return _sum(tensor, self.name) if self.size > 1 else tensor

    def exchange(self, parts: Tensor) -> Tensor:
        """Send `parts[n]` to member n, and get each one's part for this member. Differentiable."""
        return _exchange(parts, self.name) if self.size > 1 else parts


def _group(name: str) -> dist.ProcessGroup | None:
    return _groups[name] if name else None


@torch.library.custom_op("toolkit::sum_over_team", mutates_args=())
def _sum(tensor: Tensor, team: str) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=_group(team))
    return total


@torch.library.custom_op("toolkit::exchange_in_team", mutates_args=())
def _exchange(tensor: Tensor, team: str) -> Tensor:
    received = tensor.new_empty(tensor.shape)
    dist.all_to_all_single(received, tensor.contiguous(), group=_group(team))
    return received


def _register(collective: Any) -> None:
    """One that is its own transpose, and keeps the shape."""
    collective.register_fake(lambda tensor, team: tensor.new_empty(tensor.shape))
    collective.register_autograd(
        lambda ctx, gradient: (collective(gradient, ctx.team), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "team", inputs[1]),
    )


_register(_sum)
_register(_exchange)
