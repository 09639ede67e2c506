"""Named tensors in safetensors files, one file per rank, readable on any other layout."""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor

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
        self.release()


class Shard:
    """The pieces that one rank writes. With a `place` to copy each to, training may change the originals meanwhile."""

    def __init__(
        self, tensors: Mapping[str, Tensor], owns: Callable[[Tensor], bool], place: Callable[[Tensor], Tensor] | None
    ) -> None:
        self.tensors, self.pieces = {}, {}
        storages = set()
        for name, tensor in tensors.items():
            if isinstance(tensor, DTensor) and any(placement.is_partial() for placement in tensor.placements):
                tensor = tensor.full_tensor()
            if owns(tensor):
                held = local(tensor)
                shared = held.untyped_storage().data_ptr() in storages  # safetensors refuses two views of one storage.
                storages.add(held.untyped_storage().data_ptr())
                self.tensors[name] = place(held).copy_(held) if place else held.to("cpu", copy=shared).contiguous()
                self.pieces[name] = piece_of(tensor)

    def write(self, path: Path) -> None:
        if self.tensors:
            save_file(self.tensors, path, metadata={"pieces": json.dumps(self.pieces)})
        self.tensors.clear()


class Reader:
    """All ranks' files of one kind. Only the values asked for are read."""

    def __init__(self, folder: Path, kind: str) -> None:
        self.folder = folder
        self._pieces: dict[str, list[tuple[Piece, Any]]] = defaultdict(list)
        for path in sorted(folder.glob(f"{kind}-*.safetensors")):
            file = safe_open(path, "pt")
            for name, piece in json.loads(file.metadata()["pieces"]).items():
                self._pieces[name].append((Piece(*piece), file))

    def names(self) -> list[str]:
        return list(self._pieces)

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._pieces[name][0][0].shape)

    def fill(self, name: str, target: Tensor) -> Tensor:
        """Load this rank's piece of `target`, in place."""
        wanted, held = piece_of(target), local(target)
        copied = sum(wanted.fill(held, piece, file.get_tensor(name)) for piece, file in self._pieces[name])
        if copied != held.numel():
            raise TrainingError(f"{self.folder} holds {copied} of the {held.numel()} values needed of {name}.")
        return target

    def read(self, name: str) -> Tensor:
        """The whole tensor, on the CPU."""
        return self.fill(name, torch.empty(self.shape(name), dtype=self._pieces[name][0][1].get_tensor(name).dtype))
