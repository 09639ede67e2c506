"""Weights that are on `meta` until their model is placed. Each has a source, which can give any piece of it."""

import hashlib
import math
import sys
from collections.abc import Callable, Collection, Iterator, Sequence

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from toolkit import liveness
from toolkit.distributed.pieces import Piece
from toolkit.errors import UsageError
from toolkit.model_info import ModelInfo, infos_within, own_info

Source = Callable[[Piece], Tensor]
"""Gives a piece's values on the CPU, in any type. They may be a view of a file, and must not be changed."""

_SMALL = 2**20  # Values.
_INSTEAD = "Drop deferred=True where the model is loaded: its weights are then there at once."


class _Deferred(nn.Parameter):
    """Writing to `meta` does nothing. Here every write counts as a version, so that it can be refused."""

    @property
    def data(self) -> Tensor:
        return _Deferred(self.detach(), requires_grad=False)

    @data.setter
    def data(self, new: Tensor) -> None:
        is_cast = new.dtype != self.dtype or new.untyped_storage() is self.untyped_storage()
        if new.shape != self.shape or not is_cast:
            torch.autograd.graph.increment_version(self)
        Tensor.data.__set__(self, new)  # type: ignore[attr-defined]

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        if sys._getframe(1).f_globals.get("__name__") == "torch.nn.init":  # Some of those then return without a write.
            torch.autograd.graph.increment_version(self)
        return True


def sources(model: nn.Module) -> dict[Tensor, Source]:
    """Of the deferred weights of a model, and of the models inside it."""
    infos = reversed(infos_within(model).values())
    return {weight: source for info in infos for weight, source in info.sources.items()}


def defer(model: nn.Module, weight: Tensor, source: Source, shape: Sequence[int] | None = None) -> None:
    """Name the source of one of the model's weights, which is left on `meta`, in this shape."""
    if isinstance(weight, nn.Parameter):
        empty = torch.empty(weight.shape if shape is None else tuple(shape), dtype=weight.dtype, device="meta")
        _become(weight, _Deferred(empty, weight.requires_grad))
    info = own_info(model)
    if info is None:
        info = ModelInfo()
        info.give_to(model)
    # It overrides the source that a model inside has. A deep copy of the model shares a function, and all it holds.
    info.sources[weight] = lambda piece: source(piece)


def set_values(model: nn.Module, weight: Tensor, source: Source, shape: Sequence[int] | None = None) -> None:
    """Give a weight other values, in this shape: at once, or later if it is deferred."""
    if weight.is_meta:
        defer(model, weight, source, shape)
    else:
        weight.data = source(Piece.whole(weight.shape if shape is None else shape)).to(weight, copy=True)


def source_of(model: nn.Module, weight: Tensor) -> Source:
    """Whether the weight is deferred or not. For many weights, `Sources` is quicker."""
    return Sources(model)[weight]


class Sources:
    """The source of any weight of a model, deferred or not."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._deferred = model, sources(model)

    def __getitem__(self, weight: Tensor) -> Source:
        if not weight.is_meta:
            return held(weight.detach())
        if weight in self._deferred and not weight._version:
            return self._deferred[weight]
        tensors = (*self._model.named_parameters(), *self._model.named_buffers())
        name = next((name for name, each in tensors if each is weight), "A weight")
        if weight in self._deferred:
            raise UsageError(f"{name} was changed before it had values, so the change would be lost. {_INSTEAD}")
        raise UsageError(f"{name} is on the meta device, and nothing gives it values. Make it on the CPU. {_INSTEAD}")


def held(whole: Tensor) -> Source:
    return lambda piece: piece.cut(whole)


def whole(model: nn.Module, weight: Tensor) -> Tensor:
    """All the values of a weight, deferred or not, as its source gives them."""
    return source_of(model, weight)(Piece.whole(weight.shape))


def in_parts(source: Source, shape: Sequence[int]) -> Iterator[Tensor]:
    """All the values, some rows at a time. The parts are few, since a source may have to make the whole for each."""
    if math.prod(shape) <= _SMALL:
        yield source(Piece.whole(shape))
        return
    rows = math.ceil(shape[0] / 8)
    for start in range(0, shape[0], rows):
        liveness.progress()
        yield source(Piece.rows(shape, start, start + rows))


@torch.no_grad()
def fill_whole(model: nn.Module, device: torch.device | str = "cpu") -> None:
    """Give each deferred weight all its values. The parameters stay the same objects."""
    found = Sources(model)
    deferred = {weight: found[weight] for weight in (*model.parameters(), *model.buffers()) if weight.is_meta}
    for weight, source in deferred.items():
        liveness.progress()
        values = torch.empty(weight.shape, dtype=weight.dtype, device=device).copy_(source(Piece.whole(weight.shape)))
        _become(weight, nn.Parameter(values, weight.requires_grad) if isinstance(weight, nn.Parameter) else values)
    forget_sources(model)


def forget_sources(model: nn.Module) -> None:
    """They keep the model's files open."""
    for info in infos_within(model).values():
        info.sources.clear()


def sampled_digest(model: nn.Module, without: Collection[str] = ()) -> str | None:
    """Of about 64 values of each weight, rounded so that fp32 and bf16 agree. None for fp16, which would not."""
    digest, found = hashlib.sha256(), Sources(model)
    parameters = (parameter for name, parameter in model.named_parameters() if name not in without)
    for parameter in filter(Tensor.is_floating_point, parameters):  # Packed bytes would have to be made.
        if parameter.dtype == torch.float16 or isinstance(parameter, DTensor):
            return None
        piece = Piece.whole(parameter.shape)
        if parameter.numel() > _SMALL and parameter.ndim > 1:
            rows = sorted({0, len(parameter) // 2, len(parameter) - 1})
            piece = Piece(piece.shape, [[(row, row + 1) for row in rows], *piece.runs[1:]])
        values = found[parameter](piece).flatten()
        digest.update(values[:: max(1, len(values) // 64)].bfloat16().float().cpu().numpy().tobytes())
    return digest.hexdigest()[:12]


def _become(weight: Tensor, other: Tensor) -> None:
    """In place, so that ties, an optimizer and what a model has noted on the weight all stay."""
    vars(other).update(vars(weight))
    torch.utils.swap_tensors(weight, other)
