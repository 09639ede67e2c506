"""Copies from the host to a device."""

import torch
from torch import Tensor


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Without waiting on CUDA, which stages the source at once. MPS would read it later, perhaps after it is freed."""
    return tensor.to(device, non_blocking=device.type == "cuda")
