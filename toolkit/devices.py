"""What differs between kinds of device, outside a run's layout."""

from typing import TypeVar

import torch
from accelerate.utils import send_to_device
from torch import Tensor
from torch.utils._pytree import tree_map_only

T = TypeVar("T")


def send(batch: T, device: torch.device) -> T:
    """A tensor, or all those in a batch, without waiting for a CUDA device.

    MPS is waited for, since it would read the source later, perhaps after it is freed.
    """
    if device.type != "cuda":
        return send_to_device(batch, device)
    return send_to_device(tree_map_only(Tensor, _pinned, batch), device, non_blocking=True)


def _pinned(tensor: Tensor) -> Tensor:
    """From pageable memory, CUDA may first finish its queue. torch keeps pinned blocks, and reuses them when safe."""
    if not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested or tensor.is_pinned():
        return tensor
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor)


def has_bf16(device: torch.device) -> bool:
    """In hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The type that autocast would multiply it in."""
    device = tensor.device.type
    is_cast = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if is_cast else tensor.dtype


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
