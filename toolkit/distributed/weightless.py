"""Copies of a model with its whole structure. They take next to no memory but for a matrix that is being multiplied."""

import copy
from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn

from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece


def copy_with(model: nn.Module, replace: Callable[[str, Tensor], Tensor]) -> nn.Module:
    """With what `replace` gives for each parameter and buffer, by its name."""
    tensors = (*model.named_parameters(), *model.named_buffers())
    return copy.deepcopy(model, {id(tensor): replace(name, tensor) for name, tensor in tensors})


def on_meta(model: nn.Module) -> nn.Module:
    """Its buffers keep their values."""
    sources = deferred.sources(model)

    def replace(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"), tensor.requires_grad)
        if tensor in sources:
            return sources[tensor](Piece.whole(tensor.shape)).to(tensor.dtype, copy=True)
        return torch.ones_like(tensor, device="cpu") if tensor.is_meta else tensor.detach().to("cpu", copy=True)

    copied = copy_with(model, replace)
    deferred.forget_sources(copied)
    return copied


def with_made_up_weights(model: nn.Module, device: torch.device) -> nn.Module:
    """One that can be run, frozen and in fp32."""
    generator = torch.Generator().manual_seed(0)

    @cache
    def one_expert(*shape: int) -> Tensor:
        return (torch.randn(shape, generator=generator) * _scale(shape)).to(device)

    def replace(name: str, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, nn.Parameter):
            return tensor.to(device)
        if tensor.ndim > 2:  # The grouped product takes no overlapping rows.
            values = one_expert(*tensor.shape[-2:]).expand(tensor.shape)
        elif tensor.ndim == 2:  # Each row is the one before it, moved on by one value.
            values = (torch.randn(sum(tensor.shape), generator=generator) * _scale(tensor.shape)).to(device)
            values = values.as_strided(tensor.shape, (1, 1))
        else:
            values = (0.1 * torch.randn(tensor.shape, generator=generator) + (0 if "bias" in name else 1)).to(device)
        return nn.Parameter(values, requires_grad=False)

    return copy_with(model, replace).eval()


def _scale(shape: Sequence[int]) -> float:
    """Of a matrix that keeps the size of the states, about."""
    return 0.5 * max(8, min(shape)) ** -0.5
