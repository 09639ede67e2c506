"""What differs between kinds of device, outside a run's layout."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting on CUDA, which stages the source at once. MPS would read it later, perhaps after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def has_bf16(device: torch.device) -> bool:
    """In hardware. Elsewhere it is emulated, and slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu":
        return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return device.type == "mps" and torch.backends.mps.is_macos_or_newer(14, 0)


def synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
