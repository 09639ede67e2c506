"""Rows that come with a teacher's stored answers."""

import hashlib
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from toolkit import liveness
from toolkit.data.mixture import Mixture
from toolkit.data.rows import TOKEN_FIELDS, Row
from toolkit.files import fingerprint
from toolkit.loader.data import DataInfo, data_info
from toolkit.loader.order import Order
from toolkit.loader.plan import Plan
from toolkit.models.teacher_parts import AnswerStore


class Rows(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Row: ...


class RowsWithAnswers(DataInfo):
    """Rows with the teacher's answers. It tells the loop what the data that it wraps does."""

    def __init__(self, data: Rows, stores: list[AnswerStore], places: np.ndarray | None = None) -> None:
        """`places` has each row's store and its number there. Without them, one store has the rows in their order."""
        self.data, self.stores, self.places = data, stores, places
        self._info = info = data_info(data)
        self.identity, self.origin, self.access = info.identity, info.origin, info.access
        self.endless, self.seq_len, self.longest = info.endless, info.seq_len, info.longest
        self.has_sizes = info.has_sizes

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

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        return self._info.sizes(indices)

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
        liveness.progress()
    return digest.hexdigest()[:24]


def digest_of_training_rows(rows: Rows) -> str:
    """Without reading them, where they know their content. Weights choose among the rows, and do not change them."""
    if isinstance(rows, Mixture):
        return fingerprint([data_info(part).digest for part in rows.parts])
    return digest_of_rows(rows)
