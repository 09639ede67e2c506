"""FSDP2's gathering on CPUs, in the least memory."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule


class _InPlace:
    """gloo's own all-gather fills a temporary as large as its result."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: Any, async_op: bool = False) -> Any:
        parts = output_tensor.view(group.size(), -1)
        parts[group.rank()].copy_(input_tensor)
        sending = [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)]
        for work in sending:
            work.wait()
        return sending[-1]  # Given no work, FSDP2 keeps each buffer until the next, for streams that a CPU lacks.


def gather_in_place(root: nn.Module) -> None:
    gather: Any = _InPlace()
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.set_custom_all_gather(gather)
