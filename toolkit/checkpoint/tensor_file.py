"""Write a safetensors file a block at a time. The library's own writer takes every tensor to the host first."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from toolkit import liveness
from toolkit.errors import UsageError

BLOCK_BYTES = 2**26
_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def save_file(tensors: Mapping[str, Tensor], path: Path) -> None:
    """They may be on any device, and may be views of each other."""
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # So that each is aligned for its type.
    header, offset = {}, 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in _TYPES:
            raise UsageError(f"A checkpoint cannot hold {name}, which is of {tensor.dtype}. Give it another type.")
        end = offset + tensor.nbytes
        header[name] = {"dtype": _TYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [offset, end]}
        offset = end
    with path.open("wb") as file:
        file.write(encoded_header(header))
        for name in names:
            for block in _blocks(tensors[name]):
                file.write(as_bytes(block))
                liveness.progress()


def encoded_header(header: Mapping[str, object]) -> bytes:
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def _blocks(tensor: Tensor) -> Iterator[Tensor]:
    """Views, in the order of its values."""
    if tensor.nbytes > BLOCK_BYTES:
        rows = BLOCK_BYTES // tensor[0].nbytes
        for part in tensor.split(rows) if rows else tensor:
            yield from _blocks(part)
    elif tensor.numel():
        yield tensor


def as_bytes(block: Tensor) -> memoryview:
    values = block.detach().cpu().resolve_conj().resolve_neg().contiguous()
    # Even a contiguous tensor may have any stride where its size is 1.
    return values.as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
