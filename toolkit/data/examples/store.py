"""Examples in the cache, and the rows of a set."""

import hashlib
import json
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.console import count, plural
from toolkit.data.cache import META
from toolkit.data.examples.forms import Example, Form
from toolkit.data.mapping import mapped
from toolkit.data.readers.records import unread_note
from toolkit.data.readers.sources import Source
from toolkit.files import Access, fingerprint

FILES = {"ids": "<u4", "marks": "u1", "notes": "u1", "keys": "<u8", "ends": "<i8", "events": "<u4"}
BROKEN = "broken record"
_BLOCK = 2**22


class Stored:
    """A source's examples, memory-mapped."""

    def __init__(self, folder: Path, source: Source | None = None) -> None:
        self.folder, self.meta, self.source = folder, json.loads((folder / META).read_bytes()), source

    def __reduce__(self) -> tuple[Any, ...]:
        return Stored, (self.folder,)

    @cached_property
    def _arrays(self) -> dict[str, np.ndarray]:
        arrays = {name: mapped(self.folder / f"{name}.bin", dtype) for name, dtype in FILES.items()}
        return arrays | {"ends": arrays["ends"].reshape(-1, 2)}

    def __len__(self) -> int:
        return self.meta["rows"]

    @property
    def records(self) -> int:
        """Fewer than the rows, where long ones are scored in windows."""
        return self.meta["records"]

    def __getitem__(self, index: int) -> Example:
        arrays = self._arrays
        (begin, note_begin), (end, note_end) = arrays["ends"][index : index + 2]
        note = arrays["notes"][note_begin:note_end].tobytes().decode()
        return Example(arrays["ids"][begin:end].astype(np.int64), arrays["marks"][begin:end], note)

    def lengths(self) -> np.ndarray:
        return np.diff(self._arrays["ends"][:, 0])

    def marked(self) -> np.ndarray:
        """How many of each example's tokens have a mark."""
        return np.add.reduceat(self._arrays["marks"] > 0, self._arrays["ends"][:-1, 0], dtype=np.int64)

    def distinct_ids(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that occur, and those that occur with a mark."""
        ids, marks = self._arrays["ids"], self._arrays["marks"]
        seen = np.zeros((2, int(ids.max()) + 1), bool)
        for at in range(0, len(ids), _BLOCK):
            block = ids[at : at + _BLOCK]
            seen[0, block] = seen[1, block[marks[at : at + _BLOCK] > 0]] = True
        return np.flatnonzero(seen[0]), np.flatnonzero(seen[1])

    @property
    def keys(self) -> np.ndarray:
        """Equal for the copies of a record."""
        return self._arrays["keys"]

    def rows_with(self, is_wanted: Callable[[str], bool]) -> np.ndarray:
        """The rows with such a notice or feature. For a record that is left out for such a reason, the next row."""
        rows, events = self._arrays["events"].reshape(-1, 2).T
        return rows[np.isin(events, np.flatnonzero(list(map(is_wanted, self.meta["events"]))))].astype(np.int64)


class Reordered(Stored):
    """The examples in the places that a stored run gave their records. `order` has -1 where one is left out now."""

    def __init__(self, stored: Stored, order: np.ndarray) -> None:
        super().__init__(stored.folder, stored.source)
        self.stored, self.order = stored, order
        digest = fingerprint(self.meta["digest"], hashlib.sha256(order.tobytes()).hexdigest())[:12]
        self.meta |= {"digest": digest, "rows": len(order), "records": len(order)}

    def __reduce__(self) -> tuple[Any, ...]:
        return Reordered, (self.stored, self.order)

    def __getitem__(self, index: int) -> Example:
        return self.stored[self.order[index]] if self.order[index] >= 0 else Example(np.empty(0), np.empty(0))

    def lengths(self) -> np.ndarray:
        return np.append(self.stored.lengths(), 0)[self.order]

    @property
    def keys(self) -> np.ndarray:
        return np.where(self.order >= 0, self.stored.keys[self.order], np.arange(len(self), dtype=np.uint64))

    def rows_with(self, is_wanted: Callable[[str], bool]) -> np.ndarray:
        return np.flatnonzero(np.isin(self.order, self.stored.rows_with(is_wanted)) | (self.order < 0))


class ExampleRows:
    """All of a source's examples but those `held` out; or with `only_held`, just those."""

    def __init__(self, stored: Stored, form: Form, held: np.ndarray, only_held: bool, note: str = "") -> None:
        held = held[stored.lengths()[held] > 0] if only_held else held
        self.stored, self.form, self.held, self.only_held, self.note = stored, form, held, only_held, note
        self._kept_before = held - np.arange(len(held))
        self.access = stored.source.access if stored.source else Access()
        self.digest = fingerprint(stored.meta["digest"], hashlib.sha256(held.tobytes()).hexdigest(), only_held)
        self.longest = int(self.own(stored.lengths()).max())

    def own(self, values: np.ndarray) -> np.ndarray:
        """Of a value for each of the source's examples, those of these rows."""
        return values[self.held] if self.only_held else np.delete(values, self.held)

    def __len__(self) -> int:
        return len(self.held) if self.only_held else len(self.stored) - len(self.held)

    def __getitem__(self, index: int) -> dict[str, Any]:
        index = range(len(self))[index]
        place = self.held[index] if self.only_held else index + np.searchsorted(self._kept_before, index, side="right")
        example = self.stored[int(place)]
        return self.form.row(example) if len(example.ids) else self.form.blank_row()

    def longest_row(self) -> int:
        return int(self.own(self.stored.lengths()).argmax())

    def summary(self) -> str:
        examples = len(self) - (len(self.stored) - self.stored.records)
        size = f"{plural(examples, 'example')}, {count(int(self.own(self.stored.lengths()).sum()))} tokens"
        notes = filter(None, [self.note, "" if self.only_held else unread_note(self.stored.meta["unread"])])
        return size + "".join(f" ({note})" for note in notes)
