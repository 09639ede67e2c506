"""Token ids as arrays, and the marks on those that are not trained on.

A mark is a high bit of the id itself, so it stays with its token through every cut, cache and shuffle buffer.
"""

from typing import NamedTuple

import numpy as np

NO_TARGET = 1 << 30
"""The token is context: the model reads it, and does not learn to predict it."""
LEFT_OUT = 1 << 29
"""The token is no part of its document, as padding is not. It only holds its place in the file until rows are cut."""
ID = LEFT_OUT - 1


class Chunk(NamedTuple):
    """Documents end to end."""

    ids: np.ndarray
    starts: np.ndarray
    """Where each begins in `ids`."""

    def kept(self) -> "Chunk":
        """Without the tokens that are left out."""
        if not has_marks(self.ids):
            return self
        places = np.flatnonzero(self.ids & LEFT_OUT == 0)
        starts = np.unique(places.searchsorted(self.starts))
        return Chunk(self.ids[places], starts[starts < len(places)])

    def signed(self) -> np.ndarray:
        """As a single array, in which each document's first id is inverted, and so negative."""
        ids = self.ids.copy()
        starts = self.starts[self.starts < len(ids)]
        ids[starts] = ~ids[starts]
        return ids

    @classmethod
    def from_signed(cls, ids: np.ndarray) -> "Chunk":
        return cls(np.where(ids < 0, ~ids, ids), np.flatnonzero(ids < 0))


def has_marks(ids: np.ndarray) -> bool:
    return ids.dtype.itemsize > 2 and len(ids) > 0 and int(ids.max()) > ID


def kept(ids: np.ndarray) -> np.ndarray:
    return ids[ids & LEFT_OUT == 0] if has_marks(ids) else ids


def kept_signed(ids: np.ndarray) -> np.ndarray:
    chunk = Chunk.from_signed(ids)
    return chunk.kept().signed() if has_marks(chunk.ids) else ids


def whole_numbers(items: object, is_mask: bool = False) -> np.ndarray | None:
    """A record's list of ids or labels; None for anything else. A mask may also hold true and false."""
    if not isinstance(items, list):
        return None
    kinds = set(map(type, items))
    if not all(issubclass(kind, int | float) for kind in kinds) or (bool in kinds and not is_mask):
        return None
    try:
        numbers = np.array(items, np.int64)
    except (OverflowError, ValueError):
        return None
    return numbers if kinds <= {int, bool} or numbers.tolist() == items else None  # pandas writes 1 as 1.0.
