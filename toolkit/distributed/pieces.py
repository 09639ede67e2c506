"""Which part of a whole tensor a rank holds."""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

Runs = Sequence[Sequence[int]]
Box = tuple[slice, ...]


class Piece(NamedTuple):
    shape: Sequence[int]
    """The whole tensor's."""
    runs: Sequence[Runs]
    """For each dimension, the (start, stop) ranges of the whole that the piece holds, side by side."""

    @classmethod
    def whole(cls, shape: Sequence[int]) -> "Piece":
        return cls(list(shape), [[(0, size)] for size in shape])

    @classmethod
    def rows(cls, shape: Sequence[int], start: int, stop: int) -> "Piece":
        return cls(list(shape), [[(start, min(stop, shape[0]))], *cls.whole(shape[1:]).runs])

    @property
    def sizes(self) -> list[int]:
        return [sum(stop - start for start, stop in runs) for runs in self.runs]

    def cut(self, whole: Tensor) -> Tensor:
        """This piece of `whole`: a view, unless it has several runs in one dimension."""
        for dim, runs in enumerate(self.runs):
            parts = [whole.narrow(dim, start, stop - start) for start, stop in runs or [(0, 0)]]
            whole = parts[0] if len(parts) == 1 else torch.cat(parts, dim)
        return whole

    def overlaps(self, other: "Piece") -> Iterator[tuple[Box, Box]]:
        """Each box that both pieces hold, as its place in this one and in the other."""
        for sides in product(*map(_overlaps, self.runs, other.runs)):
            yield tuple(side[0] for side in sides), tuple(side[1] for side in sides)

    def fill(self, target: Tensor, other: "Piece", source: Any) -> int:
        """Copy what `source`, which holds the `other` piece, has of this one. Returns the number of values."""
        copied = 0
        for here, there in self.overlaps(other):
            target[here] = source[there]
            copied += math.prod(side.stop - side.start for side in here)
        return copied


def local(tensor: Tensor) -> Tensor:
    """The storage that this rank holds, outside autograd."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def piece_of(tensor: Tensor) -> Piece:
    if not isinstance(tensor, DTensor):
        return Piece.whole(tensor.shape)
    runs = []
    for dim, size in enumerate(tensor.shape):
        along = tuple(_along(placement, dim, tensor.ndim) for placement in tensor.placements)
        runs.append(_held(size, tensor.device_mesh, along))
    return Piece(list(tensor.shape), runs)


def fill_from_whole(tensor: Tensor, whole: Tensor) -> None:
    """Give this rank's piece of `tensor` its values."""
    piece_of(tensor).fill(local(tensor), Piece.whole(whole.shape), whole)


def _along(placement: Any, dim: int, ndim: int) -> Any:
    """The placement as it acts on one dimension alone."""
    if placement.is_replicate() or placement.dim % ndim != dim:
        return Replicate()
    return type(placement)(0, split_factor=placement.split_factor) if hasattr(placement, "split_factor") else Shard(0)


@lru_cache(maxsize=1024)
def _held(size: int, mesh: Any, placements: tuple[Any, ...]) -> Runs:
    """Shard the indices themselves, so that torch's own rules say where they go, interleaved shards included."""
    held = distribute_tensor(torch.arange(size), mesh, placements, src_data_rank=None).to_local().cpu()
    breaks = (held.diff() != 1).nonzero().flatten() + 1
    return [(int(run[0]), int(run[-1]) + 1) for run in held.tensor_split(breaks) if len(run)]


def _overlaps(mine: Runs, theirs: Runs) -> list[tuple[slice, slice]]:
    found = []
    for (start, stop, shift), (other_start, other_stop, other_shift) in product(_shifted(mine), _shifted(theirs)):
        low, high = max(start, other_start), min(stop, other_stop)
        if low < high:
            found.append((slice(low - shift, high - shift), slice(low - other_shift, high - other_shift)))
    return found


def _shifted(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run, with what turns an index of the whole into one of the piece."""
    offset = 0
    for start, stop in runs:
        yield start, stop, start - offset
        offset += stop - start
