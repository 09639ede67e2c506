"""Which file holds which piece of each tensor, so that a rank opens only the files that it needs.

Ranks that divide a tensor evenly make one entry, so the index of 512 ranks is about as long as that of 8.
"""

import json
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from toolkit.distributed.pieces import Piece, Runs


def packed(value: Any) -> bytes:
    """JSON that many ranks send alike. The main process need unpack only the ones that differ."""
    return zlib.compress(json.dumps(value, allow_nan=False).encode())


def unpacked(data: bytes) -> Any:
    return json.loads(zlib.decompress(data))


class Held(NamedTuple):
    """What one file has of one tensor."""

    dtype: str
    piece: Piece


class Contents(NamedTuple):
    """What one file holds. Tensors of one type and piece form a group."""

    names: bytes
    """Each group's type and shape, and each name's group."""
    runs: list[Sequence[Runs]]
    """Of each group's piece."""

    @classmethod
    def of(cls, tensors: Mapping[str, Held]) -> "Contents":
        groups = {repr(held): held for held in tensors.values()}
        numbers = {key: number for number, key in enumerate(groups)}
        kinds = [(held.dtype, held.piece.shape) for held in groups.values()]
        names = {name: numbers[repr(held)] for name, held in tensors.items()}
        return cls(packed([kinds, names]), [held.piece.runs for held in groups.values()])


class Series(NamedTuple):
    """Pieces that differ only in their rows. The first is that of `rank`, and has `runs`."""

    rank: int
    runs: Sequence[Runs]
    pieces: int = 1
    rank_step: int = 0
    row_step: int = 0

    def runs_of(self, number: int) -> Sequence[Runs]:
        if number == 0:
            return self.runs
        shift = number * self.row_step
        return [[(start + shift, stop + shift) for start, stop in self.runs[0]], *self.runs[1:]]

    def near(self, wanted: Piece) -> list[int]:
        """The numbers of the pieces that may have some of the wanted rows."""
        if self.pieces == 1:
            return [0]
        found: set[int] = set()
        for start, stop in wanted.runs[0]:
            first = (start - self.runs[0][-1][1]) // self.row_step + 1
            end = math.ceil((stop - self.runs[0][0][0]) / self.row_step)
            found.update(range(max(0, first), min(self.pieces, end)))
        return sorted(found)

    def extended(self, rank: int, runs: Sequence[Runs]) -> "Series | None":
        """With one more piece, if that is the next."""
        longer = self._replace(pieces=self.pieces + 1)
        if self.pieces == 1:
            longer = longer._replace(rank_step=rank - self.rank, row_step=runs[0][0][0] - self.runs[0][0][0])
        is_next = rank == self.rank + self.pieces * longer.rank_step and runs == longer.runs_of(self.pieces)
        return longer if is_next and longer.row_step > 0 else None


class Entry(NamedTuple):
    shape: Sequence[int]
    dtype: str
    layout: int


@dataclass
class Index:
    kind: str
    tensors: dict[str, Entry] = field(default_factory=dict)
    layouts: list[list[Series]] = field(default_factory=list)
    """Tensors that are divided alike share one."""

    @classmethod
    def of(cls, kind: str, ranks: Iterable[tuple[int, Contents]]) -> "Index":
        """Ranks may hold different names. Of a tensor that several sets of ranks have, the first set's counts."""
        alike: dict[bytes, list[tuple[int, Contents]]] = {}
        for rank, contents in ranks:
            alike.setdefault(contents.names, []).append((rank, contents))
        described: dict[str, tuple[str, list[int]]] = {}
        holders: dict[str, list[tuple[bytes, int]]] = {}
        for key in alike:
            groups, names = unpacked(key)
            for name, group in names.items():
                described.setdefault(name, groups[group])
                holders.setdefault(name, []).append((key, group))

        index, numbers = cls(kind), dict[tuple[tuple[bytes, int], ...], int]()
        for name, (dtype, shape) in described.items():
            number = numbers.setdefault(tuple(holders[name]), len(numbers))
            if number == len(index.layouts):
                pieces = {rank: each.runs[group] for key, group in holders[name] for rank, each in alike[key]}
                index.layouts.append(_in_series(shape, _first_copy(shape, pieces)))
            index.tensors[name] = Entry(shape, dtype, number)
        return index

    def overlapping(self, name: str, wanted: Piece) -> Iterator[tuple[str, Piece]]:
        """Each file that has some of the wanted piece, with the piece that it holds."""
        entry = self.tensors[name]
        for series in self.layouts[entry.layout]:
            for number in series.near(wanted):
                piece = Piece(entry.shape, series.runs_of(number))
                if next(wanted.overlaps(piece), None):
                    yield file_name(self.kind, series.rank + number * series.rank_step), piece

    def to_json(self) -> str:
        tensors = {name: entry._asdict() for name, entry in self.tensors.items()}
        layouts = [[series._asdict() for series in layout] for layout in self.layouts]
        return json.dumps({"kind": self.kind, "tensors": tensors, "layouts": layouts})

    @classmethod
    def from_json(cls, text: bytes) -> "Index":
        body = json.loads(text)
        tensors = {name: Entry(**entry) for name, entry in body["tensors"].items()}
        return cls(body["kind"], tensors, [[Series(**series) for series in layout] for layout in body["layouts"]])


def file_name(kind: str, rank: int) -> str:
    return f"{kind}-{rank}.safetensors"


def _first_copy(shape: Sequence[int], pieces: Mapping[int, Sequence[Runs]]) -> list[tuple[int, Sequence[Runs]]]:
    """The lowest ranks that together have the whole tensor."""
    found: dict[str, tuple[int, Sequence[Runs]]] = {}
    missing = math.prod(shape)
    for rank in sorted(pieces):
        runs = [[(start, stop) for start, stop in along] for along in pieces[rank]]
        size = math.prod(Piece(shape, runs).sizes)
        if missing > 0 and size and repr(runs) not in found:
            found[repr(runs)] = rank, runs
            missing -= size
    return list(found.values())


def _in_series(shape: Sequence[int], pieces: list[tuple[int, Sequence[Runs]]]) -> list[Series]:
    def order(held: tuple[int, Sequence[Runs]]) -> Any:
        _, runs = held
        return runs[1:], Piece(shape, runs).sizes, runs[:1]

    layout: list[Series] = []
    for rank, runs in sorted(pieces, key=order):
        if layout and (longer := layout[-1].extended(rank, runs)):
            layout[-1] = longer
        else:
            layout.append(Series(rank, runs))
    return layout
