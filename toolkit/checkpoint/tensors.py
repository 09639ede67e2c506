"""Read named tensors from the ranks' safetensors files, on any other layout."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from toolkit import liveness, migration
from toolkit.checkpoint.contents import index_name
from toolkit.checkpoint.index import Contents, Held, Index
from toolkit.checkpoint.store import Manifest
from toolkit.distributed.once import once
from toolkit.distributed.pieces import Piece, local, piece_of
from toolkit.errors import TrainingError


def read_index(folder: Path, manifest: Manifest, kind: str) -> Index:
    if index_name(kind) in manifest.files:
        return Index.from_json((folder / index_name(kind)).read_bytes())
    files = {name: entry for name, entry in manifest.files.items() if name.startswith(f"{kind}-")}
    if not files:
        return Index(kind)

    def make() -> Index:
        ranks = []
        for rank, tensors in migration.unindexed_tensors(folder, files):
            held = {name: Held(dtype, Piece(*piece)) for name, (dtype, piece) in tensors.items()}
            ranks.append((rank, Contents.of(held)))
        return Index.of(kind, ranks)

    return once(["the index of", files], make)  # It is from before there were indexes, and that takes every file.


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
            self._sources[key] = list(self.index.overlapping(name, wanted))
        return self._sources[key]
