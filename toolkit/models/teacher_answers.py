"""A teacher's stored answers, and rows that come with them. docs/distillation.md describes the format."""

import hashlib
import json
import math
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from toolkit.data.mixture import Mixture
from toolkit.data.rows import TOKEN_FIELDS, Row
from toolkit.digests import Stamp
from toolkit.files import fingerprint
from toolkit.loader.data import DataInfo, data_info
from toolkit.loader.order import Order
from toolkit.loader.plan import Plan

_HEADER = 128  # The fewest bytes before a .npy file's values.


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...


class AnswerStore:
    """The answers for one set of rows, in parts that each appear whole or not at all."""

    def __init__(self, folder: Path) -> None:
        meta = json.loads((folder / "rows.json").read_bytes())
        self.folder, self.digest, self.rows_per_part = folder, meta["digest"], meta["rows per part"]
        self._stamp = Stamp.of(folder / "rows.json")
        self.ends = np.load(folder / "ends.npy", mmap_mode="r")
        """The number of targets before each row, and last the number of all."""
        self.parts = range(math.ceil(len(self) / self.rows_per_part))

    def __reduce__(self) -> tuple[Any, ...]:
        return AnswerStore, (self.folder,)

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        part = row // self.rows_per_part
        first = self.ends[self.rows(part).start]
        return self.read(part)[self.ends[row] - first : self.ends[row + 1] - first]

    def path(self, part: int) -> Path:
        return self.folder / f"part-{part:06d}.npy"

    def rows(self, part: int) -> range:
        return range(part * self.rows_per_part, min((part + 1) * self.rows_per_part, len(self)))

    def read(self, part: int) -> np.ndarray:
        return _mapped(self.path(part), self._stamp)

    def missing(self, entry: np.dtype) -> list[int]:
        """The parts whose files are absent or too short, where `entry` is one target's answer."""
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("part-*.npy")}

        def is_whole(part: int) -> bool:
            targets = int(self.ends[self.rows(part).stop] - self.ends[self.rows(part).start])
            return sizes.get(self.path(part).name, 0) >= _HEADER + targets * entry.itemsize

        return [part for part in self.parts if not is_whole(part)]


@lru_cache(maxsize=32)
def _mapped(path: Path, store: Stamp) -> np.ndarray:
    """`store` tells this file from that of an earlier cache at its path."""
    return np.load(path, mmap_mode="r")


class RowsWithAnswers(DataInfo):
    """Rows with the teacher's answers. It tells the loop what the data that it wraps does."""

    def __init__(self, data: Rows, stores: list[AnswerStore], places: np.ndarray | None = None) -> None:
        """`places` has each row's store and its number there. Without them, one store has the rows in their order."""
        self.data, self.stores, self.places = data, stores, places
        self._info = info = data_info(data)
        self.identity, self.origin, self.access = info.identity, info.origin, info.access
        self.endless, self.seq_len, self.longest = info.endless, info.seq_len, info.longest

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> Row:
        store, number = (0, index) if self.places is None else self.places[index]
        row, answers = self.data[index], self.stores[store][number]
        return {
            **row,
            "teacher_ids": answers["ids"].astype(np.int32),
            "teacher_log_probs": answers["log_probs"],
            "teacher_losses": answers["loss"],
        }

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        return [self[index] for index in indices]

    @property
    def digest(self) -> str | None:
        return self._info.digest

    def longest_rows(self) -> list[int]:
        return self._info.longest_rows()

    def row_order(self, seed: int, shuffle: bool) -> Order | None:
        return self._info.row_order(seed, shuffle)

    def summary(self) -> str | None:
        return self._info.summary()

    def describe_run(self, plan: Plan, last_step: int | None) -> str | None:
        return self._info.describe_run(plan, last_step)


def row_bytes(row: Row) -> bytes:
    return b"".join(np.asarray(row[key]).tobytes() for key in TOKEN_FIELDS)


def digest_of_rows(rows: Rows) -> str:
    digest = hashlib.sha256()
    for index in range(len(rows)):
        digest.update(row_bytes(rows[index]))
    return digest.hexdigest()[:24]


def digest_of_training_rows(rows: Rows) -> str:
    """Without reading them, where they know their content. Weights choose among the rows, and do not change them."""
    if isinstance(rows, Mixture):
        return fingerprint([data_info(part).digest for part in rows.parts])
    return digest_of_rows(rows)
