"""Named tensors in safetensors files, one file per rank, readable on any other layout."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit import liveness
from toolkit.checkpoint.index import Held, Index
from toolkit.distributed.pieces import Piece, local, piece_of
from toolkit.errors import TrainingError


class Staging:
    """Host memory for a save's copy, kept for the next: touching new memory takes several times as long as copying."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
        self._used: Counter[tuple[Any, ...]] = Counter()

    def take(self, like: Tensor) -> Tensor:
        key = (like.shape, like.dtype)
        if self._used[key] == len(self._buffers[key]):
            self._buffers[key].append(torch.empty(like.shape, dtype=like.dtype))
        self._used[key] += 1
        return self._buffers[key][self._used[key] - 1]

    def release(self) -> None:
        self._used.clear()

    def warm(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            self.take(tensor).zero_()
            liveness.progress()
        self.release()


class Shard:
    """The pieces that one rank writes. With a `place` to copy each to, training may change the originals meanwhile."""

    def __init__(
        self, tensors: Mapping[str, Tensor], owns: Callable[[Tensor], bool], place: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.tensors: dict[str, Tensor] = {}
        self.contents: dict[str, Held] = {}
        storages = set()
        for name, tensor in tensors.items():
            liveness.progress()
            if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
                tensor = tensor.full_tensor()
            if owns(tensor):
                held = local(tensor)
                shared = held.untyped_storage().data_ptr() in storages  # safetensors refuses two views of one storage.
                storages.add(held.untyped_storage().data_ptr())
                self.tensors[name] = place(held).copy_(held) if place else held.to("cpu", copy=shared).contiguous()
                self.contents[name] = Held(str(held.dtype).removeprefix("torch."), piece_of(tensor))

    def write(self, path: Path) -> None:
        save_file(self.tensors, path)
        self.tensors.clear()


class Reader:
    """All ranks' files of one kind. Only those that hold the values asked for are opened."""

    def __init__(self, folder: Path, index: Index) -> None:
        self.folder, self.index = folder, index
        self._files: dict[str, Any] = {}
        self._sources: dict[tuple[int, str], list[tuple[str, Piece]]] = {}

    def names(self) -> list[str]:
        return list(self.index.tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self.index.tensors[name].shape)

    def dtype(self, name: str) -> torch.dtype:
        return getattr(torch, self.index.tensors[name].dtype)

    def fill(self, name: str, target: Tensor) -> Tensor:
        """Load this rank's piece of `target`, in place."""
        self._copy(name, piece_of(target), local(target))
        return target

    def read(self, name: str, piece: Piece | None = None) -> Tensor:
        """The whole tensor, or a piece of it, on the CPU."""
        piece = piece or Piece.whole(self.shape(name))
        return self._copy(name, piece, torch.empty(piece.sizes, dtype=self.dtype(name)))

    def _copy(self, name: str, wanted: Piece, held: Tensor) -> Tensor:
        copied = 0
        for file, piece in self._overlapping(name, wanted):
            if file not in self._files:
                self._files[file] = safe_open(self.folder / file, "pt")
            copied += wanted.fill(held, piece, self._files[file].get_tensor(name))
            liveness.progress()
        if copied != held.numel():
            raise TrainingError(f"{self.folder} holds {copied} of the {held.numel()} values needed of {name}.")
        return held

    def _overlapping(self, name: str, wanted: Piece) -> list[tuple[str, Piece]]:
        """Found once for all the tensors that are divided alike."""
        entry = self.index.tensors[name]
        key = entry.layout, repr(wanted)
        if key not in self._sources:
            pieces = ((file, Piece(entry.shape, runs)) for file, runs in self.index.layouts[entry.layout])
            self._sources[key] = [(file, piece) for file, piece in pieces if next(wanted.overlaps(piece), None)]
        return self._sources[key]
