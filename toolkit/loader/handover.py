"""Bring a step from a worker process, with at most one file descriptor however many tensors it has.

torch's own way takes two descriptors for each tensor. It also pickles in a queue's thread, which drops an item that it
cannot send, and so leaves the trainer waiting for ever.
"""

import io
import math
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.errors import TrainingError, UsageError

# Bytes from which an array stays in shared memory. A smaller one is copied out, so keeping it does not hold the block.
_LARGE = 2**16
_ALIGNMENT = 64  # That of torch's own tensors. A kernel may round otherwise at another.


class Packed(NamedTuple):
    """It holds only bytes and numbers, so sending it cannot fail."""

    pickled: bytes
    """A small step itself, or else the handle of a block of shared memory."""
    spans: list[tuple[int, int]]
    """Where in that block the pickled step lies, and then each of its large arrays."""


def pack(value: object) -> Packed:
    large: list[memoryview] = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _LARGE or buffer.raw().readonly:
            return True
        large.append(buffer.raw())
        return False

    file = io.BytesIO()
    try:
        _Pickler(file, protocol=5, buffer_callback=is_small).dump(value)
    except Exception as error:  # An object's own __reduce__ may raise anything.
        raise UsageError(
            f"A loader worker cannot hand its batch over: {error}. Put only what can be pickled into rows and "
            "batches, or use --workers 0."
        ) from None
    if not large and file.tell() < _LARGE:
        return Packed(file.getvalue(), [])
    return _share([file.getbuffer(), *large])


def unpack(packed: Packed) -> Any:
    if not packed.spans:
        return pickle.loads(packed.pickled)
    block = pickle.loads(packed.pickled).numpy()
    pickled, *large = [block[start:stop] for start, stop in packed.spans]
    return pickle.loads(pickled, buffers=large)


def _share(buffers: list[memoryview]) -> Packed:
    spans, size = [], 0
    for buffer in buffers:
        spans.append((size, size + buffer.nbytes))
        size += _ALIGNMENT * math.ceil(buffer.nbytes / _ALIGNMENT)
    try:
        block = torch.empty(size, dtype=torch.uint8, device="cpu").share_memory_()
        handle = bytes(ForkingPickler.dumps(block))
    except (OSError, RuntimeError) as error:
        raise TrainingError(
            f"A loader worker cannot hand over a step of {size / 1e6:,.1f} MB: {error}. Give the job more shared "
            "memory (/dev/shm; with Docker, --shm-size) and open files (ulimit -n), or use --workers 0."
        ) from None
    for buffer, (start, stop) in zip(buffers, spans, strict=True):
        block.numpy()[start:stop] = buffer
    return Packed(handle, spans)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        """A plain tensor goes as its bytes. Any other is pickled as usual, which is slower and needs no descriptor."""
        if type(value) is not Tensor or not _is_plain(value):
            return NotImplemented
        order = None
        if not value.is_contiguous():  # Such as channels-last images, which keep their layout.
            order = sorted(range(value.dim()), key=value.stride, reverse=True)
            value = value.permute(order).contiguous()
        content = value.as_strided([value.numel()], [1]).view(torch.uint8).numpy()
        return _tensor, (pickle.PickleBuffer(content.data), value.dtype, tuple(value.shape), order)


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    has_more_than_values = tensor.requires_grad or tensor.is_conj() or tensor.is_neg() or bool(vars(tensor))
    return is_dense and not has_more_than_values and tensor.numel() > 0


def _tensor(buffer: Any, dtype: torch.dtype, shape: tuple[int, ...], order: list[int] | None) -> Tensor:
    tensor = torch.frombuffer(buffer, dtype=dtype).view(shape)
    if isinstance(buffer, bytearray):  # It was copied out, and is not aligned.
        tensor = tensor.clone()
    if order is None:
        return tensor
    return tensor.permute([order.index(dimension) for dimension in range(len(order))])
