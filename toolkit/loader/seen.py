"""The rows that an earlier order has taken, so that a run whose data has changed can pass over them. No table."""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np

from toolkit import liveness
from toolkit.loader.permutation import permute, positions_of

_AT_ONCE = 2**20


class Seen(TypedDict):
    """Of the rows from `begin` to `end`, those that were among the first `count` of a pass over `length` rows."""

    begin: int
    end: int
    shift: int
    """Added to a row's index, it gives the index that the pass knew it by."""
    length: int
    seed: int | None
    """None where the pass was not shuffled."""
    count: int


def start_of_pass(begin: int, length: int, seed: int | None, count: int) -> Seen:
    return {"begin": begin, "end": begin + length, "shift": -begin, "length": length, "seed": seed, "count": count}


def moved(seen: Sequence[Seen], rows: range, to: int) -> list[Seen]:
    """What `seen` says of `rows`, once those begin at `to`."""
    by, found = to - rows.start, []
    for each in seen:
        begin, end = max(each["begin"], rows.start), min(each["end"], rows.stop)
        if begin < end and each["count"]:
            found.append(each | {"begin": begin + by, "end": end + by, "shift": each["shift"] - by})
    return found


def are_seen(rows: np.ndarray, seen: Sequence[Seen]) -> np.ndarray:
    found = np.zeros(len(rows), bool)
    for each in seen:
        inside = (rows >= each["begin"]) & (rows < each["end"])
        found[inside] |= positions_of(rows[inside] + each["shift"], each["length"], each["seed"]) < each["count"]
    return found


def count_seen(rows: range, seen: Sequence[Seen]) -> int:
    """Only rows that shared a pass with others, or had several, must be gone through."""
    seen = moved(seen, rows, rows.start)
    if len(seen) < 2 and all(each["end"] - each["begin"] == each["length"] for each in seen):
        return sum(each["count"] for each in seen)
    total = 0
    for start in rows[::_AT_ONCE]:
        total += int(are_seen(np.arange(start, min(start + _AT_ONCE, rows.stop)), seen).sum())
        liveness.progress()
    return total


def next_unseen(rows: range, seed: int | None, position: int, count: int, seen: Sequence[Seen]) -> np.ndarray:
    """In a pass over `rows`, the next `count` positions whose rows are not seen. Fewer, if the pass ends first."""
    found, stretch = np.empty(0, np.int64), 4 * count
    while len(found) < count and position < len(rows):
        positions = np.arange(position, min(position + stretch, len(rows)))
        is_seen = are_seen(rows.start + permute(positions, len(rows), seed), seen)
        found = np.concatenate([found, positions[~is_seen]])
        position, stretch = position + stretch, min(4 * stretch, max(stretch, _AT_ONCE))
        liveness.progress()
    return found[:count]
