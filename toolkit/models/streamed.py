"""Weights that stay in their files. A model that has them runs, merges and is saved with a few rows in memory."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from toolkit import liveness
from toolkit.distributed import deferred
from toolkit.distributed.pieces import Piece

BLOCK = 2**20
"""Values that are read at once."""

Rows = Callable[[slice], Tensor]
"""Gives a range of a weight's first dimension, on the CPU, in any type. They must not be changed.

One that builds on a streamed tensor takes its `rows_of`: indexing it from in there would read it whole.
"""

aten = torch.ops.aten


def blocks(shape: Sequence[int]) -> Iterator[Any]:
    """Indices that cover a tensor of this shape, in order."""
    if not shape:
        yield ...
        return
    step = max(1, BLOCK // max(1, math.prod(shape[1:])))
    for start in range(0, shape[0], step):
        yield slice(start, min(start + step, shape[0]))
        liveness.progress()


@dataclass
class _Values:
    """Stands for a storage: a tensor shares it with those that are detached from it."""

    rows: Rows


class Streamed(Tensor):
    """A CPU tensor that reads its values anew for each use.

    Any operation works on it, by reading it whole. Those that large weights usually meet read a block at a time.
    """

    values_: _Values

    @staticmethod
    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, values: _Values) -> "Streamed":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=torch.device("cpu"))
        tensor.values_ = values
        return tensor

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"Streamed({tuple(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = _BY_BLOCKS[func](*args, **kwargs or {}) if func in _BY_BLOCKS else NotImplemented
            return func(*args, **kwargs or {}) if result is NotImplemented else result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, Streamed):
            if func is aten.detach.default:
                return Streamed(first.shape, first.dtype, first.values_)
            if func in (aten.clone.default, aten._to_copy.default) and str(kwargs.get("device") or "cpu") == "cpu":
                return streamed(first.shape, kwargs.get("dtype") or first.dtype, rows_of(first))
            if func is aten.set_.source_Tensor and args[1] is first:  # As peft's adapters of experts do.
                return first
            if func is aten.copy_.default and args[1].shape == first.shape:
                first.values_.rows = rows_of(args[1])
                return first
            if func._schema.is_mutable:  # From now on it is in memory.
                changed = func(whole(first), *tree_map_only(Streamed, whole, args[1:]), **kwargs)
                first.values_.rows = rows_of(changed)
                return first
        return func(*tree_map_only(Streamed, whole, args), **tree_map_only(Streamed, whole, kwargs))


def streamed(shape: Sequence[int], dtype: torch.dtype, rows: Rows) -> Tensor:
    return Streamed(shape, dtype, _Values(rows))


def rows_of(tensor: Tensor) -> Rows:
    """Of a streamed tensor, the values that it has now."""
    if not isinstance(tensor, Streamed):
        return tensor.detach().__getitem__
    rows, dtype = tensor.values_.rows, tensor.dtype
    return lambda block: rows(block).to(dtype)


def whole(tensor: Tensor) -> Tensor:
    """In memory."""
    if not isinstance(tensor, Streamed):
        return tensor
    rows, values = rows_of(tensor), torch.empty(tensor.shape, dtype=tensor.dtype)
    for block in blocks(tensor.shape):
        values[block] = rows(block)
    return values


def same(found: Tensor, expected: Tensor) -> bool:
    """Whether `found` is `expected`, rounded to its type."""
    if found.shape != expected.shape:
        return False
    return all(found[block].equal(expected[block].to(found.device, found.dtype)) for block in blocks(found.shape))


def from_source(source: deferred.Source, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Small vectors are read at once."""
    if len(shape) < 2 and math.prod(shape) <= BLOCK:
        return source(Piece.whole(shape)).to(dtype, copy=True)
    return streamed(shape, dtype, lambda block: source(Piece.rows(shape, block.start, block.stop)))


def as_source(tensor: Tensor) -> deferred.Source:
    """A streamed tensor is read in the same blocks for any piece, so its values do not depend on the layout."""
    if not isinstance(tensor, Streamed):
        return deferred.held(tensor.detach())
    rows, shape, dtype = rows_of(tensor), tensor.shape, tensor.dtype

    def read(piece: Piece) -> Tensor:
        values = torch.empty(piece.sizes, dtype=dtype)
        for block in blocks(shape):
            part = Piece.rows(shape, block.start, block.stop)
            if any(piece.overlaps(part)):
                piece.fill(values, part, rows(block))
        return values

    return read


def stream_weights(model: nn.Module) -> None:
    """Make a model with deferred weights one that runs. Tied weights stay tied."""
    sources = deferred.Sources(model)
    new = {
        old: nn.Parameter(from_source(sources[old], old.shape, old.dtype), old.requires_grad)
        for old in model.parameters()
        if old.is_meta
    }
    _replace_parameters(model, new)
    deferred.forget_sources(model)


def hold_weights(model: nn.Module, device: torch.device | str) -> None:
    """Read a model's streamed weights onto a device, one at a time."""
    found = [each for each in model.parameters() if isinstance(each, Streamed)]
    _replace_parameters(model, {old: nn.Parameter(whole(old).to(device), old.requires_grad) for old in found})


def _replace_parameters(model: nn.Module, new: Mapping[nn.Parameter, nn.Parameter]) -> None:
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(module, name, new.get(old, old))


def _are_ids(index: Any) -> bool:
    return isinstance(index, Tensor) and index.dtype in (torch.int32, torch.int64)


def _get(weight: Tensor, index: Any) -> Any:
    if not isinstance(weight, Streamed):
        return NotImplemented
    if isinstance(index, slice) and index.step is None:
        start, stop, _ = index.indices(len(weight))
        return rows_of(weight)(slice(start, max(start, stop)))
    if type(index) is not int and not _are_ids(index):
        return NotImplemented
    ids = torch.arange(len(weight))[index]
    rows, found = rows_of(weight), torch.empty(*ids.shape, *weight.shape[1:], dtype=weight.dtype)
    for block in blocks(weight.shape):
        if (inside := (ids >= block.start) & (ids < block.stop)).any():
            found[inside] = rows(block)[ids[inside] - block.start]
    return found


def _set(weight: Tensor, ids: Any, values: Any) -> Any:
    if not (isinstance(weight, Streamed) and _are_ids(ids) and isinstance(values, Tensor)):
        return NotImplemented
    values = whole(values).detach().expand(*ids.shape, *weight.shape[1:])
    weight.values_.rows = partial(_with_rows, rows_of(weight), torch.arange(len(weight))[ids], values)
    return None


def _with_rows(rows: Rows, ids: Tensor, values: Tensor, block: slice) -> Tensor:
    inside = (ids >= block.start) & (ids < block.stop)
    return rows(block).index_copy(0, ids[inside] - block.start, values[inside]) if inside.any() else rows(block)


def _index_copy(weight: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    if not (isinstance(weight, Streamed) and dim == 0):
        return NotImplemented
    changed = weight.detach().clone()
    _set(changed, index, source)
    return changed


def _embedding(input: Tensor, weight: Tensor, padding_idx: Any = None, max_norm: Any = None, *_: Any, **__: Any) -> Any:
    return _get(weight, input) if max_norm is None else NotImplemented


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not isinstance(weight, Streamed) or weight.ndim != 2:
        return NotImplemented
    rows = rows_of(weight)
    parts = [F.linear(input, rows(block), None if bias is None else bias[block]) for block in blocks(weight.shape)]
    return torch.cat(parts, dim=-1)


_BY_BLOCKS: dict[Any, Callable[..., Any]] = {
    Tensor.__getitem__: _get,
    Tensor.__setitem__: _set,
    Tensor.index_copy: _index_copy,
    F.embedding: _embedding,
    F.linear: _linear,
}
