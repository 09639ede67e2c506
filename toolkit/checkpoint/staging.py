"""Host memory for a background save's copy."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from toolkit import liveness


class Staging:
    """It is kept for the next save, since touching new memory takes several times as long as copying."""

    def __init__(self) -> None:
        self._buffers: list[Tensor] = []

    def take(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """A buffer for each. Those of the last save that fit none are freed before any is made."""
        spare = defaultdict(list)
        while self._buffers:
            spare[self._buffers[-1].shape, self._buffers[-1].dtype].append(self._buffers.pop())
        kept = [fitting.pop() if (fitting := spare[each.shape, each.dtype]) else None for each in tensors]
        for unused in spare.values():
            unused.clear()
        for buffer, like in zip(kept, tensors, strict=True):
            self._buffers.append(torch.empty(like.shape, dtype=like.dtype, device="cpu") if buffer is None else buffer)
        return list(self._buffers)

    def warm(self, tensors: Sequence[Tensor]) -> None:
        for buffer in self.take(tensors):
            buffer.zero_()
            liveness.progress()

    def free(self) -> None:
        self._buffers = []
