"""bitsandbytes' nf4 with double quantisation, with all that one weight needs in one row of bytes.

One tensor of bytes is sharded like any parameter, and neither FSDP2 nor `model.to` casts it. Nothing is kept in bytes
viewed as floats, since a GPU's copies may change those that read as NaN.
"""

import math
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit import liveness
from toolkit.errors import import_extra

_BLOCK = 64  # Values that share a scale.
_GROUP = 256  # Scales that share a scale of their own.
_ALIGNMENT = 16  # Bytes, for a GPU's vector loads.
_AT_ONCE = 2**22  # Values on the device while packing.


class _Parts(NamedTuple):
    """Views of a packed weight."""

    codes: Tensor
    """Two values to a byte."""
    scales: Tensor
    """A byte for each block: its distance from `mean`, as a share of its group's scale."""
    group_scales: Tensor
    mean: Tensor


def bitsandbytes() -> ModuleType:
    return import_extra("bitsandbytes.functional", "qlora", "Quantising")


def packed_size(shape: Sequence[int]) -> int:
    """In bytes."""
    return sum(_sizes(shape))


def pack(weight: Tensor, device: torch.device) -> Tensor:
    """Gives the same bytes, on the CPU, whichever `device` does the work and with any number of threads.

    bitsandbytes' own call does not: its kernels round differently, and its mean depends on the order of a sum.
    """
    packed = torch.zeros(packed_size(weight.shape), dtype=torch.uint8)
    parts, scales = _parts(packed, weight.shape), []
    levels = bitsandbytes().get_4bit_type("nf4", device="cpu")
    bounds = ((levels[:-1] + levels[1:]) / 2).to(device)
    chunks = weight.detach().reshape(-1).split(_AT_ONCE)
    for values, codes in zip(chunks, parts.codes.split(_AT_ONCE // 2), strict=True):
        blocks = F.pad(values.to(device).float(), (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
        largest = blocks.abs().amax(dim=1, keepdim=True)
        # One reciprocal, one product and comparisons: IEEE 754 leaves a device no choice in these.
        scaled = blocks * largest.clamp(min=torch.finfo(torch.float32).tiny).reciprocal()
        nearest = torch.bucketize(scaled, bounds, out_int32=True).to(torch.uint8).flatten()
        codes.copy_(nearest[::2] << 4 | nearest[1::2])
        scales.append(largest.flatten().cpu())
        liveness.progress()

    exact = torch.cat(scales)
    parts.mean.fill_(float(exact.numpy().mean(dtype=np.float64)))
    rounded, state = bitsandbytes().quantize_blockwise(
        exact - parts.mean, _scale_levels(exact.device), blocksize=_GROUP
    )
    parts.scales.copy_(rounded)
    parts.group_scales.copy_(state.absmax)
    return packed


def unpack(packed: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Computed in fp32, and then rounded to `dtype`."""
    library = bitsandbytes()
    parts = _parts(packed.to(torch.uint8), shape)  # FSDP2 in torch 2.11 gathers each byte as a bf16 number.
    scales = library.dequantize_blockwise(
        parts.scales, absmax=parts.group_scales, code=_scale_levels(packed.device), blocksize=_GROUP
    )
    state = library.QuantState(
        scales.add_(parts.mean), torch.Size([len(scales), _BLOCK]), blocksize=_BLOCK, quant_type="nf4", dtype=dtype
    )
    return library.dequantize_4bit(parts.codes, state).view(-1)[: math.prod(shape)].view(*shape)


@cache
def _scale_levels(device: torch.device) -> Tensor:
    return bitsandbytes().create_dynamic_map().to(device)


def _sizes(shape: Sequence[int]) -> list[int]:
    """Of the codes, the scales, a gap, the groups' scales and the mean."""
    blocks = math.ceil(math.prod(shape) / _BLOCK)
    return [blocks * _BLOCK // 2, blocks, -blocks % _ALIGNMENT, 4 * math.ceil(blocks / _GROUP), 4]


def _parts(packed: Tensor, shape: Sequence[int]) -> _Parts:
    codes, scales, _, group_scales, mean = packed.split(_sizes(shape))
    return _Parts(codes, scales, group_scales.view(torch.float32), mean.view(torch.float32))
