"""Tensors in 8 bits: torchao's dynamic codes, and a scale for each block of values.

torchao cuts its blocks from whatever piece a rank holds, so what it stores fits only one layout. Here a block lies
within one row of the whole tensor, and so the codes and scales are the same on every layout.
"""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit.distributed.pieces import local

BLOCK = 64
"""The values that share a scale."""
_SHORTEST_ROW = 32  # A shorter last dimension, such as a convolution's, is joined with those before it.


class Code(NamedTuple):
    """256 levels up to 1, which are denser near 0."""

    levels: Tensor
    limits: Tensor
    """For each level, where the next one becomes the nearer."""
    guesses: Tensor
    """By the first 16 bits of a number: its nearest level, or the one below that."""

    def nearest(self, values: Tensor) -> Tensor:
        """torchao's binary search gives the same, and takes ten times as long where it is not compiled."""
        flat = values.flatten()
        guess = self.guesses.index_select(0, (flat.view(torch.int32) >> 16) & 0xFFFF)
        return (guess + (flat >= self.limits.index_select(0, guess))).view_as(values)


@cache
def code(signed: bool, device: torch.device) -> Code:
    from torchao.optim.quant_utils import create_dynamic_map

    levels = torch.tensor(create_dynamic_map(signed))
    between = (levels[:-1] + levels[1:]) / 2
    first_bits = torch.arange(2**16, dtype=torch.int32) << 16
    lowest = torch.minimum(first_bits.view(torch.float32), (first_bits | 0xFFFF).view(torch.float32))
    guesses = torch.bucketize(lowest, between, right=True, out_int32=True)
    limits = F.pad(between, (0, 1), value=math.nan)  # Nothing is beyond the last level, not even infinity.
    return Code(levels.to(device), limits.to(device), guesses.to(device))


class Quantised(NamedTuple):
    """Some rows of a tensor, on one device."""

    codes: Tensor
    scales: Tensor
    """The last dimension counts the blocks of a row."""
    code: Code

    def read(self) -> Tensor:
        levels = self.code.levels.index_select(0, self.codes.flatten().int())
        return self._from_blocks(self._as_blocks(levels) * self.scales.view(-1, 1))

    def write(self, values: Tensor) -> None:
        blocks = self._as_blocks(values)
        # torchao's least scale, 1e-12, is above the second moments of a large model.
        scales = blocks.abs().amax(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
        self.codes.copy_(self._from_blocks(self.code.nearest(blocks / scales[:, None])))
        self.scales.copy_(scales.view_as(self.scales))

    def _as_blocks(self, values: Tensor) -> Tensor:
        """Zeros fill the last block of each row."""
        rows = values.reshape(self._rows(), -1)
        if lacking := -rows.shape[1] % BLOCK:
            rows = F.pad(rows, (0, lacking))
        return rows.reshape(-1, BLOCK)

    def _from_blocks(self, blocks: Tensor) -> Tensor:
        width = self.codes.numel() // self._rows()
        return blocks.view(self._rows(), -1)[:, :width].reshape(self.codes.shape)

    def _rows(self) -> int:
        return self.scales.numel() // self.scales.shape[-1]


def quantised_bytes(shape: Sequence[int]) -> int:
    return math.prod(shape) + 4 * math.prod(_scales_shape(shape, _row_dimensions(shape)))


def zero_codes(like: Tensor) -> Tensor:
    """Divided among the ranks as `like` is."""
    return _divided_as(like, local(like).new_zeros(local(like).shape, dtype=torch.uint8), like.shape)


def zero_scales(like: Tensor) -> Tensor:
    """Each rank has those of its own rows."""
    rows = _row_dimensions(like.shape)
    piece = local(like).new_zeros(_scales_shape(local(like).shape, rows), dtype=torch.float32)
    return _divided_as(like, piece, _scales_shape(like.shape, rows))


def is_cut_through_blocks(tensor: Tensor) -> bool:
    """FSDP2 cuts only between rows. Tensor parallel also cuts through them. The answer is the same on every rank."""
    if not isinstance(tensor, DTensor):
        return False
    rows, parts = _row_dimensions(tensor.shape), 1
    for ranks, placement in zip(tensor.device_mesh.shape, tensor.placements, strict=True):
        if not placement.is_replicate() and placement.dim % tensor.ndim >= rows:  # type: ignore[attr-defined]
            parts *= ranks * int(getattr(placement, "split_factor", 1))  # Only interleaved shards have one.
    return parts > 1 and tensor.shape[-1] % (parts * BLOCK) != 0


def _row_dimensions(shape: Sequence[int]) -> int:
    """How many of the first dimensions count the rows."""
    return len(shape) - 1 if shape[-1] >= _SHORTEST_ROW else 1


def _scales_shape(shape: Sequence[int], row_dimensions: int) -> list[int]:
    return [*shape[:row_dimensions], math.ceil(math.prod(shape[row_dimensions:]) / BLOCK)]


def _divided_as(like: Tensor, piece: Tensor, shape: Sequence[int]) -> Tensor:
    if not isinstance(like, DTensor):
        return piece
    whole = torch.empty(shape, device="meta")
    return DTensor.from_local(piece, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride())
