"""A teacher's stored answers, and rows that come with them. docs/distillation.md describes the format."""

import hashlib
import json
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.files import fingerprint


class AnswerStore:
    """The answers for one set of rows, in parts that each appear whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.meta = folder, json.loads((folder / "rows.json").read_bytes())
        self.size, self.ends = self.meta["rows per part"], np.load(folder / "ends.npy", mmap_mode="r")
        self.parts = range(-(-(len(self.ends) - 1) // self.size))

    def __reduce__(self) -> tuple[Any, ...]:
        return AnswerStore, (self.folder,)

    def path(self, part: int) -> Path:
        return self.folder / f"part-{part:06d}.npy"

    def rows(self, part: int) -> range:
        return range(part * self.size, min((part + 1) * self.size, len(self.ends) - 1))

    def missing(self, entry: np.dtype) -> list[int]:
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("part-*.npy")}
        needed = (int(self.ends[self.rows(part).stop] - self.ends[self.rows(part).start]) for part in self.parts)
        return [
            p
            for p, n in zip(self.parts, needed, strict=True)
            if sizes.get(self.path(p).name, 0) < 128 + n * entry.itemsize
        ]

    def __getitem__(self, row: int) -> np.ndarray:
        first = self.ends[row // self.size * self.size]
        return mapped(self.path(row // self.size), self.meta["digest"])[
            self.ends[row] - first : self.ends[row + 1] - first
        ]


@lru_cache(maxsize=32)
def mapped(path: Path, digest: str) -> np.ndarray:
    return np.load(path, mmap_mode="r")


class RowsWithAnswers:
    """Rows with the teacher's answers. In all else it is the data that it wraps."""

    def __init__(self, data: Any, stores: list[AnswerStore], places: np.ndarray | None = None) -> None:
        """`places` has each row's store and its number there. Without them, one store has the rows in their order."""
        self.data, self.stores, self.places = data, stores, places

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "data":
            raise AttributeError(name)
        return getattr(self.data, name)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, index: int) -> dict[str, Any]:
        store, number = (0, index) if self.places is None else self.places[index]
        row, answers = self.data[index], self.stores[store][number]
        answered = {"teacher_log_probs": answers["log_probs"], "teacher_losses": answers["loss"]}
        return {**row, **answered, "teacher_ids": answers["ids"].astype(np.int32)}

    def __getitems__(self, indices: Sequence[int]) -> list[Any]:
        return [self[index] for index in indices]


def row_key(row: dict[str, Any]) -> bytes:
    return b"".join(np.asarray(row[key]).tobytes() for key in ("input_ids", "targets", "position_ids"))


def digest_of_rows(rows: Any) -> str:
    digest = hashlib.sha256()
    for index in range(len(rows)):
        digest.update(row_key(rows[index]))
    return digest.hexdigest()[:24]


def digest_of_training_rows(rows: Any) -> str:
    """Without reading them, where they know their content. Weights choose among the rows, and do not change them."""
    if not hasattr(rows, "parts"):
        return digest_of_rows(rows)
    return fingerprint([part.digest for part in rows.parts])
