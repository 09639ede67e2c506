"""Which file holds which piece of each tensor, so that a rank opens only the files that it needs."""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from toolkit.distributed.pieces import Piece, Runs


class Held(NamedTuple):
    """What one file has of one tensor."""

    dtype: str
    piece: Piece


class Entry(NamedTuple):
    shape: Sequence[int]
    dtype: str
    layout: int


@dataclass
class Index:
    tensors: dict[str, Entry] = field(default_factory=dict)
    layouts: list[list[tuple[str, Sequence[Runs]]]] = field(default_factory=list)
    """Each is a list of files with the ranges that they hold. Tensors that are divided alike share one."""

    @classmethod
    def of(cls, files: Iterable[tuple[str, Mapping[str, Held]]]) -> "Index":
        """Files may hold different names. Of a piece that several have, the first copy counts."""
        holders: dict[str, dict[str, tuple[str, Held]]] = {}
        for file, contents in files:
            for name, held in contents.items():
                holders.setdefault(name, {}).setdefault(json.dumps(held.piece.runs), (file, held))
        index, numbers = cls(), dict[str, int]()
        for name, pieces in holders.items():
            layout = [(file, held.piece.runs) for file, held in pieces.values()]
            number = numbers.setdefault(json.dumps(layout), len(numbers))
            if number == len(index.layouts):
                index.layouts.append(layout)
            _, first = next(iter(pieces.values()))
            index.tensors[name] = Entry(first.piece.shape, first.dtype, number)
        return index

    def to_json(self) -> str:
        tensors = {name: entry._asdict() for name, entry in self.tensors.items()}
        return json.dumps({"tensors": tensors, "layouts": self.layouts})

    @classmethod
    def from_json(cls, text: bytes) -> "Index":
        body = json.loads(text)
        return cls({name: Entry(**entry) for name, entry in body["tensors"].items()}, body["layouts"])
