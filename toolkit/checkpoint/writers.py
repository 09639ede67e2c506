"""Which rank writes what. Replicas hold the same trained tensors, so each writes an even part of their bytes.

The tensors are laid end to end and cut between rows. Every replica works the same cuts out by itself.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit.distributed.mesh import Mesh
from toolkit.distributed.pieces import Piece, local, piece_of

MOST_WRITERS = 64
"""Of the replicas. At a resume, a rank opens a file of each."""


class Part(NamedTuple):
    """What a rank writes of one tensor."""

    values: Tensor
    piece: Piece


@dataclass(frozen=True)
class Writer:
    """One rank, as one of the `replicas` that share the writing."""

    owns: Callable[[Tensor], bool]
    """Whether it is the first in its replica to hold its piece of a tensor."""
    replica: int = 0
    replicas: int = 1

    @classmethod
    def among_replicas(cls, mesh: Mesh) -> "Writer":
        return cls(mesh.owns_in_replica, mesh.place["replicate"], mesh.sizes["replicate"])

    def parts(
        self, tensors: Mapping[str, Tensor], is_alike: Callable[[Tensor], bool]
    ) -> tuple[dict[str, Part], dict[str, int]]:
        """Its own, and the bytes of each tensor that the replicas share.

        They share a tensor if it `is_alike` on all. The first writes the rest, and numbers such as a step count.
        """
        held: dict[str, Part] = {}
        shared: dict[str, int] = {}
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
                tensor = tensor.full_tensor()
            if self.owns(tensor):
                values = local(tensor)
                held[name] = Part(values, piece_of(tensor))
                if self.replicas > 1 and is_alike(tensor) and values.ndim and values.numel():
                    shared[name] = values.nbytes

        own, offset, span = {}, 0, self._span(sum(shared.values()))
        for name, part in held.items():
            if name in shared:
                if rows := _rows_beginning_in(part.values, span.start - offset, span.stop - offset):
                    own[name] = Part(part.values[rows.start : rows.stop], _rows_of(part.piece, rows))
                offset += shared[name]
            elif self.replica == 0:
                own[name] = part
        return own, shared

    def _span(self, total: int) -> range:
        """Its bytes. Where only some replicas write, they are spread evenly, and so over the nodes."""
        writers = min(self.replicas, MOST_WRITERS)
        number = math.ceil(self.replica * writers / self.replicas)
        if number * self.replicas // writers != self.replica:
            return range(0)
        return range(total * number // writers, total * (number + 1) // writers)


def _rows_beginning_in(values: Tensor, start: int, stop: int) -> range:
    """Between two offsets in bytes, which may lie outside it."""
    row_bytes = values.nbytes // len(values)
    return range(max(0, math.ceil(start / row_bytes)), min(len(values), math.ceil(stop / row_bytes)))


def _rows_of(piece: Piece, rows: range) -> Piece:
    """`rows` count within the piece."""
    runs, before = [], 0
    for start, stop in piece.runs[0]:
        first, end = max(start, start + rows.start - before), min(stop, start + rows.stop - before)
        if first < end:
            runs.append((first, end))
        before += stop - start
    return Piece(piece.shape, [runs, *piece.runs[1:]])
