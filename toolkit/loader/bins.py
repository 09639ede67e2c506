"""Put items into bins of about equal load. The result depends on whole numbers alone, so every rank finds the same."""

import heapq
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TypeVar

import numpy as np

T = TypeVar("T")
Bins = list[list[int]]

_EVEN_ENOUGH = 1.005  # The fullest bin over the mean.
_MOST_SWAPS = 256


def balanced(
    loads: np.ndarray, counts: Sequence[int], families: np.ndarray | None = None, overheads: np.ndarray | None = None
) -> Bins:
    """Bins of `counts` items. Each also bears the overhead of every family in it; family 0 has none."""
    if families is None or overheads is None:
        families, overheads = np.zeros(len(loads), np.int64), np.zeros(1, np.int64)
    starts = [_largest_first(loads, counts)]
    if families.any():
        by_family = np.empty(len(loads), np.int64)
        by_family[_by_family(loads, families)] = np.repeat(np.arange(len(counts)), counts)
        starts.append(by_family)
    tries = [_Swaps(bins, len(counts), loads, families, overheads) for bins in starts]
    for each in tries:
        each.improve()
    best = min(tries, key=lambda each: (each.totals.max(), each.totals.sum()))
    return in_runs(np.argsort(best.bins, kind="stable").tolist(), counts)


def in_runs(items: Sequence[int], counts: Sequence[int]) -> Bins:
    return [list(items[start:stop]) for start, stop in pairwise([0, *accumulate(counts)])]


def _largest_first(loads: np.ndarray, counts: Sequence[int]) -> np.ndarray:
    """Each item's bin: the lightest one that has room."""
    bins, sizes = np.empty(len(loads), np.int64), loads.tolist()
    lightest = sorted((0, count, number) for number, count in enumerate(counts) if count)
    for item in np.argsort(-loads, kind="stable").tolist():
        total, room, number = heapq.heappop(lightest)
        bins[item] = number
        if room > 1:
            heapq.heappush(lightest, (total + sizes[item], room - 1, number))
    return bins


def _by_family(loads: np.ndarray, families: np.ndarray) -> np.ndarray:
    """The largest first within each, and those of no family last."""
    return np.lexsort((-loads, -families))


class _Swaps:
    """Exchanges an item of the fullest bin with one of another, while that lowers the fuller of the two."""

    def __init__(
        self, bins: np.ndarray, count: int, loads: np.ndarray, families: np.ndarray, overheads: np.ndarray
    ) -> None:
        self.bins, self.loads, self.families, self.overheads = bins, loads, families, overheads
        self.members = np.zeros((count, len(overheads)), np.int32)
        np.add.at(self.members, (bins, families), 1)
        self.totals = (self.members > 0) @ overheads
        np.add.at(self.totals, bins, loads)

    def improve(self) -> None:
        everything = np.arange(len(self.bins))[None]
        for _ in range(_MOST_SWAPS):
            fullest = int(self.totals.argmax())
            if self.totals[fullest] <= _EVEN_ENOUGH * self.totals.mean():
                return
            own = np.flatnonzero(self.bins == fullest)[:, None]
            here, there = self._after(own, everything), self._after(everything, own)
            fuller = np.where(self.bins == fullest, self.totals[fullest], np.maximum(here, there))
            best = np.unravel_index(fuller.argmin(), fuller.shape)
            if fuller[best] >= self.totals[fullest]:
                return
            leaving, coming = own[best[0], 0], best[1]
            other = self.bins[coming]
            self.totals[fullest], self.totals[other] = here[best], there[best]
            self._move(leaving, other)
            self._move(coming, fullest)

    def _after(self, leaving: np.ndarray, coming: np.ndarray) -> np.ndarray:
        """The total of the bin of `leaving`, with `coming` in its place."""
        bins, old, new = self.bins[leaving], self.families[leaving], self.families[coming]
        totals = self.totals[bins] - self.loads[leaving] + self.loads[coming]
        if len(self.overheads) == 1:
            return totals
        added = self.overheads[new] * (self.members[bins, new] == 0)
        dropped = self.overheads[old] * (self.members[bins, old] == 1)
        return totals + (added - dropped) * (old != new)

    def _move(self, item: int, target: int) -> None:
        self.members[self.bins[item], self.families[item]] -= 1
        self.members[target, self.families[item]] += 1
        self.bins[item] = target


def first_fit(loads: np.ndarray, families: np.ndarray, capacity: int) -> Bins:
    """Few bins within `capacity`; a larger item goes alone. A family takes bins that follow each other."""
    bins: Bins = []
    room, first, family = np.full(len(loads), min(capacity, int(loads.sum()))), 0, None
    for item in _by_family(loads, families).tolist():
        if families[item] != family:
            family = families[item]
            first = max(0, len(bins) - 1) if family else 0
        fits = room[first : len(bins)] >= loads[item]
        number = first + int(fits.argmax()) if fits.any() else len(bins)
        if number == len(bins):
            bins.append([])
        bins[number].append(item)
        room[number] -= loads[item]
    return bins


def next_fit(order: Sequence[int], sides: np.ndarray, capacity: int, padded: bool) -> Bins:
    """Runs of `order` within `capacity`; a larger item goes alone. If `padded`, each side is padded by itself."""
    bins: Bins = []
    total = widest_first = widest_second = 0
    for item, (first, second) in zip(order, sides[list(order)].tolist(), strict=True):
        total, widest_first, widest_second = (
            total + first + second,
            max(widest_first, first),
            max(widest_second, second),
        )
        if not bins or ((len(bins[-1]) + 1) * (widest_first + widest_second) if padded else total) > capacity:
            bins.append([])
            total, widest_first, widest_second = first + second, first, second
        bins[-1].append(item)
    return bins


def padded_batches(items: Sequence[T], length: Callable[[T], int], tokens: int) -> list[list[T]]:
    """Runs of `items` that have at most so many tokens with their padding. A longer item goes alone."""
    sides = np.array([(length(item), 0) for item in items]).reshape(-1, 2)
    return [[items[number] for number in run] for run in next_fit(range(len(items)), sides, tokens, padded=True)]
