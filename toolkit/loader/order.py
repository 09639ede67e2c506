"""Which row stands at which position: a function of the seed, with no table in memory."""

from typing import Any, Protocol

import numpy as np

from toolkit.seeds import derive

Cursor = dict[str, Any]
"""A place in the data. `epoch` counts finished passes, and `offset` the rows taken in this one."""

_ROUNDS = 8


class Order(Protocol):
    """Data may bring its own, as `row_order(seed, shuffle)`."""

    def take(self, cursor: Cursor, count: int, step: int) -> tuple[np.ndarray, Cursor]:
        """The indices of up to `count` rows for `step`, and the cursor after them."""
        ...


class Epochs:
    """Every row once per pass, with a short batch at its end."""

    def __init__(self, length: int, seed: int, shuffle: bool) -> None:
        self.length, self.seed, self.shuffle = length, seed, shuffle

    def take(self, cursor: Cursor, count: int, step: int) -> tuple[np.ndarray, Cursor]:
        epoch, stop = cursor["epoch"], min(cursor["offset"] + count, self.length)
        rows = np.arange(cursor["offset"], stop)
        if self.shuffle:
            rows = permute(rows, self.length, derive(self.seed, "order", epoch))
        return rows, {"epoch": epoch + 1, "offset": 0} if stop == self.length else {"epoch": epoch, "offset": stop}


def permute(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """The values at `positions` of a seeded permutation of range(length).

    A Feistel network permutes the numbers of the next even bit width; one that lands past the end goes through again.
    """
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive(seed, index)) for index in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & (2**half - 1)
        for key in keys:
            mixed = (right + key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9
            left, right = right, left ^ (mixed >> (64 - half))
        values[outside] = (left << half) | right
        outside = values >= length
    return values.astype(np.int64)
