"""Where each process stands among the others. All arithmetic on ranks is here."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cached_property
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor

from toolkit.distributed import launcher
from toolkit.distributed.team import Team
from toolkit.distributed.world import PATIENT, World, before_training, cpu_groups

T = TypeVar("T")
Result = TypeVar("Result")

DIMENSIONS = ("pipeline", "replicate", "shard", "context", "tensor")
"""From the outermost to the innermost, so that neighbouring ranks, which have the fastest links, split a layer."""

_WITH_OWN_ROWS = ("replicate", "shard")
_WITH_OWN_LAYERS = ("pipeline",)
# torch's mesh, under the names that Accelerate's FSDP2 path looks up. Weights are sharded over the context too.
_DEVICE_DIMENSIONS = {
    "pp": ("pipeline",),
    "dp_replicate": ("replicate",),
    "dp_shard_cp": ("shard", "context"),
    "tp": ("tensor",),
}
_WITHOUT_SHARDS = _DEVICE_DIMENSIONS | {"dp_replicate": ("replicate", "shard", "context"), "dp_shard_cp": ()}


class Mesh:
    """A data rank is a set of processes that work on the same rows."""

    def __init__(self, world: World, sizes: Mapping[str, int], timeout_minutes: float = 30, fsdp: bool = True) -> None:
        self._device_dimensions = _DEVICE_DIMENSIONS if fsdp else _WITHOUT_SHARDS
        self.world, self._timeout = world, before_training(timeout_minutes)
        self._groups: list[dist.ProcessGroup] = []
        self.is_main = world.is_main
        self.sizes = {name: sizes.get(name, 1) for name in DIMENSIONS}
        self.place = self._place_of(world.rank)
        self.data_size = math.prod(self.sizes[name] for name in _WITH_OWN_ROWS)
        self._data_ranks = [self._data_rank_of(rank) for rank in range(world.size)]
        self.data_rank = self._data_ranks[world.rank]
        self.is_first_in_stage = self.place["context"] == self.place["tensor"] == 0
        """Among the processes of its data rank."""
        self.counts_rows = self.is_first_in_stage and self.place["pipeline"] == self.sizes["pipeline"] - 1
        """Whether this is the one process of its data rank that counts the rows in a sum over all processes.

        It is on the last stage, which has the head.
        """
        self.copies: list[Tensor] = []
        """This stage's weights that an earlier one holds too."""

    def _place_of(self, rank: int) -> dict[str, int]:
        place = {}
        for name in reversed(DIMENSIONS):
            rank, place[name] = divmod(rank, self.sizes[name])
        return place

    def _data_rank_of(self, rank: int) -> int:
        place, data_rank = self._place_of(rank), 0
        for name in _WITH_OWN_ROWS:
            data_rank = data_rank * self.sizes[name] + place[name]
        return data_rank

    @cached_property
    def devices(self) -> DeviceMesh:
        """For sharding tensors. Every process must ask together the first time."""
        shape = tuple(math.prod(self.sizes[name] for name in names) for names in self._device_dimensions.values())
        devices = init_device_mesh(self.world.device.type, shape, mesh_dim_names=tuple(_DEVICE_DIMENSIONS))
        self._groups += devices.get_all_groups()
        self._set_timeout(self._timeout)
        return devices

    @cached_property
    def neighbours(self) -> Team:
        """Those of this node and stage, whose links are fast. Every process must ask together the first time."""
        in_stage = self.world.size // self.sizes["pipeline"]
        size = math.gcd(in_stage, *self.world.gather(launcher.neighbours()))  # Nodes may differ in size.
        if size in (1, self.world.size):
            return Team(size, self.world.rank % size)
        return self._own_team([range(first, first + size) for first in range(0, self.world.size, size)])

    @cached_property
    def context(self) -> Team:
        """Those that divide this one's tokens. Every process must ask together the first time."""
        return self.team("context") if self.sizes["context"] > 1 else Team()

    @cached_property
    def peers(self) -> Team:
        """Those of this data rank, for tensors on the CPU. Every process must ask together the first time."""
        return Team.of(*cpu_groups(self.world, self._lines({*DIMENSIONS} - {*_WITH_OWN_ROWS})))

    def team(self, dimension: str, only: Sequence[int] | None = None) -> Team:
        """A new group of those that differ only in a dimension, or of `only` some of its places. For every process."""
        lines = self._lines({dimension})
        return self._own_team(lines if only is None else [[line[place] for place in only] for line in lines])

    def _lines(self, dimensions: Collection[str]) -> list[list[int]]:
        lines: dict[tuple[int, ...], list[int]] = {}
        for rank in range(self.world.size):
            others = tuple(index for name, index in self._place_of(rank).items() if name not in dimensions)
            lines.setdefault(others, []).append(rank)
        return list(lines.values())

    def _own_team(self, teams: Sequence[Sequence[int]]) -> Team:
        group, _ = dist.new_subgroups_by_enumeration(list(map(list, teams)), timeout=self._timeout)
        if group is None:
            return Team()
        self._groups.append(group)
        return Team.of(group)

    @contextmanager
    def without_timeouts(self) -> Iterator[None]:
        """For as long as the watchdog runs. Gloo's and NCCL's own would name no rank, and cut long work off."""
        before = self._timeout
        self._set_timeout(PATIENT)
        try:
            yield
        finally:
            self._set_timeout(before)

    def _set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        if self.world.size > 1 and (everyone := dist.group.WORLD):
            for group in (everyone, *self._groups):
                group.set_timeout(timeout)

    def along(self, dimension: str) -> DeviceMesh:
        """The processes that differ from this one only in a dimension."""
        return self.devices[next(own for own, names in self._device_dimensions.items() if dimension in names)]

    def owns(self, tensor: Tensor) -> bool:
        """Whether this process is the first of those that hold its piece of `tensor`, and so counts or saves it."""
        return self._is_first_holder(tensor, set(_WITH_OWN_LAYERS))

    def owns_in_replica(self, tensor: Tensor) -> bool:
        """The same, among the processes of this replica."""
        return self._is_first_holder(tensor, {*_WITH_OWN_LAYERS, "replicate"})

    def _is_first_holder(self, tensor: Tensor, divided: set[str]) -> bool:
        if any(tensor is copy or tensor is copy.grad for copy in self.copies):
            return False
        if isinstance(tensor, DTensor):
            for name, placement in zip(tensor.device_mesh.mesh_dim_names or (), tensor.placements, strict=True):
                if not placement.is_replicate():
                    divided.update(self._device_dimensions[name])
        return all(index == 0 for name, index in self.place.items() if name not in divided)

    def sum(self, values: Tensor) -> Tensor:
        """Add up over all processes, on the device and in place."""
        if self.world.size > 1:
            dist.all_reduce(values)
        return values

    def any_replica(self, flags: Sequence[bool]) -> list[bool]:
        """For each flag, whether a replica of this process has it set. Stages may have different numbers of flags."""
        if self.sizes["pipeline"] == 1:
            return self.world.any(flags)  # It does not wait for the device.
        counts = torch.tensor(flags, dtype=torch.int32, device=self.world.device)
        sum_over(self.along("replicate"), counts)
        return [count > 0 for count in counts.tolist()]

    def gather_data_ranks(self, value: T) -> list[T]:
        """One value for each data rank, on every process."""
        return self.combine_data_ranks(value, list)

    def combine_data_ranks(self, value: T, merge: Callable[[list[T]], Result]) -> Result:
        """The main process merges one value for each data rank, given in their order. Every process gets the result."""
        values = self.data_ranks_to_main(value)
        return self.world.on_main(lambda: merge(values))

    def data_ranks_to_main(self, value: T) -> list[T]:
        """One value for each data rank, on the main process. The others get nothing."""
        sent = self.world.gather_to_main([value] if self.counts_rows else [])
        return [each for own in sent for each in own]

    def scatter_data_ranks(self, values: Sequence[T] | None) -> T:
        """This data rank's entry of the main process's list."""
        return self.world.scatter(None if values is None else [values[data_rank] for data_rank in self._data_ranks])


def sum_over(devices: DeviceMesh, values: Tensor) -> None:
    """Add up over the processes of one dimension, in place."""
    dist.all_reduce(values, group=devices.get_group())
