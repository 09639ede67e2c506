"""A source's examples in the cache."""

import hashlib
import struct
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.data.entry import Entry
from toolkit.files import fingerprint
from toolkit.loader.costs import SIZE, sizes_of
from toolkit.migration.examples import Trait

_FILES = {"ids": "<u4", "marks": "u1", "notes": "u1", "ends": "<i8", "traits": "<u4", "records": "<i8"}
_FILES |= {"keys": "<u8", "prompt_keys": "<u8", "sizes": str(SIZE)}
LAYOUT = [_FILES, list(Trait.__members__), "setup"]
"""Part of the cache's key, so that examples are prepared again when it changes."""
_BLOCK = 2**22


class Example(NamedTuple):
    ids: np.ndarray
    marks: np.ndarray
    """A small number for each token, which means what the form says."""
    note: str = ""


Packed = tuple[bytes, bytes, bytes, bytes]
"""An example's ids, marks, note and size, as the files have them."""


def packed(example: Example, size: bytes) -> Packed:
    ids, marks = (np.asarray(getattr(example, name), _FILES[name]).tobytes() for name in ("ids", "marks"))
    return ids, marks, example.note.encode(), size


class Writer:
    """Fills a folder record by record, for `Stored` to read."""

    def __init__(self, folder: Path, stack: ExitStack) -> None:
        self._files = {name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in _FILES}
        self._digest = hashlib.sha256()
        self.rows = self.records = self._read = self._tokens = self._note_bytes = 0
        self._files["ends"].write(struct.pack("<qq", 0, 0))

    def add(self, examples: Sequence[Packed], key: int, traits: int = 0, prompt_key: int | None = None) -> None:
        """A record's rows. One that is left out has none. `traits` is the value of its `Trait`."""
        files = self._files
        if traits:
            files["traits"].write(struct.pack("<II", self.rows, traits))
        for ids, marks, note, size in examples:
            self._tokens, self._note_bytes = self._tokens + len(marks), self._note_bytes + len(note)
            ends = struct.pack("<qq", self._tokens, self._note_bytes)
            for name, data in (("ids", ids), ("marks", marks), ("notes", note), ("ends", ends)):
                files[name].write(data)
                self._digest.update(data)
            files["sizes"].write(size)
            files["keys"].write(key.to_bytes(8, "little"))
            files["prompt_keys"].write((prompt_key or key).to_bytes(8, "little"))
            files["records"].write(self._read.to_bytes(8, "little"))
        self._read += 1
        self.rows += len(examples)
        self.records += bool(examples)

    def meta(self) -> dict[str, object]:
        return {"rows": self.rows, "records": self.records, "digest": self._digest.hexdigest()[:12]}


class Stored:
    """A source's examples, memory-mapped."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.digest: str = entry.meta["digest"]
        self.rows: int = entry.meta["rows"]
        self.records: int = entry.meta["records"]
        """Fewer than the rows, where long ones are scored in windows."""
        self.notices: dict[str, int] = entry.meta["notices"]
        """How many records each was given for."""
        self.unread: list[str] = entry.meta["unread"]
        self.setup: dict[str, Any] = entry.meta["setup"]
        """What the setups of all its conversations have in common."""
        self._ids, self._marks, self._notes = (entry.array(name, _FILES[name]) for name in ("ids", "marks", "notes"))
        self._ends = entry.array("ends", (_FILES["ends"], 2))

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> Example:
        (begin, note_begin), (end, note_end) = self._ends[index : index + 2]
        note = self._notes[note_begin:note_end].tobytes().decode()
        return Example(self._ids[begin:end].astype(np.int64), self._marks[begin:end], note)

    def lengths(self) -> np.ndarray:
        return np.diff(self._ends[:][:, 0])

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes = self.entry.array("sizes", SIZE)
        return np.frombuffer(b"".join(sizes[index : index + 1].tobytes() for index in indices.tolist()), SIZE)

    def marked(self) -> np.ndarray:
        """How many of each example's tokens have a mark."""
        return np.add.reduceat(self._marks[:] > 0, self._ends[:-1][:, 0], dtype=np.int64)

    def distinct_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that occur, and those that occur with a mark."""
        ids, marks = self._ids[:], self._marks[:]
        occurs, occurs_marked = np.zeros((2, int(ids.max()) + 1), bool)
        for at in range(0, len(ids), _BLOCK):
            block = ids[at : at + _BLOCK]
            occurs[block] = True
            occurs_marked[block[marks[at : at + _BLOCK] > 0]] = True
        return np.flatnonzero(occurs), np.flatnonzero(occurs_marked)

    @property
    def keys(self) -> np.ndarray:
        """Equal for the copies of a record."""
        return self.entry.array("keys", _FILES["keys"])[:]

    @property
    def prompt_keys(self) -> np.ndarray:
        """The key that each record would have without its answer, where the form keeps such records."""
        return self.entry.array("prompt_keys", _FILES["prompt_keys"])[:]

    def record_numbers(self) -> np.ndarray:
        """Each example's record, counted among all that were read."""
        return self.entry.array("records", _FILES["records"])[:]

    def rows_with(self, traits: Trait) -> np.ndarray:
        """The rows that have any of these. For a record that is left out for such a reason, the next row."""
        rows, own = self.entry.array("traits", (_FILES["traits"], 2))[:].T
        return rows[own & traits.value != 0].astype(np.int64)


class Reordered(Stored):
    """The examples in the places that a stored run gave their records. `order` has -1 where one is left out now."""

    def __init__(self, stored: Stored, order: np.ndarray) -> None:
        super().__init__(stored.entry)
        self.stored, self.order = stored, order
        self.digest = fingerprint(stored.digest, hashlib.sha256(order.tobytes()).hexdigest())[:12]
        self.rows = self.records = len(order)

    def __getitem__(self, index: int) -> Example:
        return self.stored[self.order[index]] if self.order[index] >= 0 else Example(np.empty(0), np.empty(0))

    def lengths(self) -> np.ndarray:
        return np.append(self.stored.lengths(), 0)[self.order]

    def sizes(self, indices: np.ndarray) -> np.ndarray:
        sizes, places = sizes_of([(1, 0)] * len(indices)), self.order[indices]
        sizes[places >= 0] = self.stored.sizes(places[places >= 0])
        return sizes

    def marked(self) -> np.ndarray:
        return np.append(self.stored.marked(), 0)[self.order]

    @property
    def keys(self) -> np.ndarray:
        return np.where(self.order >= 0, self.stored.keys[self.order], np.arange(len(self), dtype=np.uint64))

    @property
    def prompt_keys(self) -> np.ndarray:
        return np.where(self.order >= 0, self.stored.prompt_keys[self.order], self.keys)

    def record_numbers(self) -> np.ndarray:
        return np.append(self.stored.record_numbers(), -1)[self.order]

    def rows_with(self, traits: Trait) -> np.ndarray:
        return np.flatnonzero(np.isin(self.order, self.stored.rows_with(traits)) | (self.order < 0))
