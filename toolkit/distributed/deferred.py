"""Weights that are on `meta` until their model is placed. Each has a source, which can give any piece of it."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from toolkit.distributed.pieces import Piece
from toolkit.model_info import infos_within, own_info

Source = Callable[[Piece], Tensor]
"""Gives a piece's values on the CPU, in any type. They may be a view of a file, and must not be changed."""


def sources(model: nn.Module) -> dict[Tensor, Source]:
    """Of the deferred weights of a model, and of the models inside it."""
    return {weight: source for info in infos_within(model).values() for weight, source in info.sources.items()}


def defer(model: nn.Module, weight: Tensor, source: Source) -> None:
    """Name the source of a weight on `meta`. `model` is one that `build_model` made."""
    info = own_info(model)
    assert info is not None
    info.sources[weight] = source


def source_of(model: nn.Module, weight: Tensor) -> Source:
    """Whether the weight is deferred or not. For many weights, `sources` is quicker."""
    return sources(model)[weight] if weight.is_meta else held(weight.detach())


def held(whole: Tensor) -> Source:
    return lambda piece: piece.cut(whole)


def whole(model: nn.Module, weight: Tensor) -> Tensor:
    """All the values of a weight, deferred or not, as its source gives them."""
    return source_of(model, weight)(Piece.whole(weight.shape))


@torch.no_grad()
def fill_whole(model: nn.Module, device: torch.device | str = "cpu") -> None:
    """Give each deferred weight all its values. The parameters stay the same objects."""
    found = sources(model)
    for weight in (*model.parameters(), *model.buffers()):
        if weight.is_meta and weight in found:
            values = torch.empty_like(weight, device=device).copy_(found[weight](Piece.whole(weight.shape)))
            is_parameter = isinstance(weight, nn.Parameter)
            torch.utils.swap_tensors(weight, nn.Parameter(values, weight.requires_grad) if is_parameter else values)
    forget_sources(model)


def forget_sources(model: nn.Module) -> None:
    """They keep the model's files open."""
    for info in infos_within(model).values():
        info.sources.clear()
