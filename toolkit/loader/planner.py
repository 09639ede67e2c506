"""Decide which rows go to which rank, and into which micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from toolkit.loader.bins import Bins, balanced, first_fit, in_runs, next_fit
from toolkit.loader.costs import Costing, Costs


@dataclass(frozen=True)
class Budget:
    """The most that a micro-batch may have: rows or tokens. With neither, it is a rank's whole share."""

    rows: int | None = None
    tokens: int | None = None

    @property
    def flag(self) -> str:
        return "--micro_batch_tokens" if self.tokens else "--micro_batch_size"

    def for_rows_of(self, seq_len: int | None) -> "Budget":
        """In rows, where all have that many tokens."""
        return Budget(max(1, self.tokens // seq_len)) if self.tokens and seq_len else self

    def for_passes(self, least: int, rows: int) -> "Budget":
        """Where there is none: one that makes at least so many passes of a rank's `rows`, if they are enough."""
        return Budget(max(1, rows // least)) if self == Budget() and least > 1 else self


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Its unit is a group of rows that stay together. It knows a group by its number, and perhaps by its size."""

    ranks: int
    budget: Budget = Budget()
    costing: Costing = Costing.PADDED
    regroups: bool = False
    """Whether any rows may go together. Otherwise each rank and each micro-batch has a run of them, in order."""

    @property
    def uses_sizes(self) -> bool:
        return bool(self.budget.tokens or (self.regroups and (self.ranks > 1 or self.budget.rows)))

    def share(self, rank: int, groups: int) -> range:
        """Which of a step's groups a rank gets, in order and as evenly as can be. The last ranks may get none."""
        each, more = divmod(groups, self.ranks)
        first = rank * each + min(rank, more)
        return range(first, first + each + (1 if rank < more else 0))

    def cut(self, rows: Sequence[int], sizes: np.ndarray | None = None) -> Bins:
        """One rank's groups, of so many `rows` each, as micro-batches in order. One over the budget goes alone."""
        order = range(len(rows))
        if self.budget.tokens and sizes is not None:
            return next_fit(order, sizes["sides"], self.budget.tokens, self.costing is Costing.PADDED)
        sides = np.stack([rows, np.zeros_like(rows)], axis=1)
        return next_fit(order, sides, self.budget.rows or sum(rows), padded=False)

    def plan(self, rank: int, rows: int, sizes: np.ndarray | None = None) -> tuple[Bins, int]:
        """The places in each of a rank's micro-batches, and the most micro-batches that any rank has."""
        passes = len(self._in_order(0, rows, None))  # No rank has more rows than the first.
        if sizes is None:
            return self._in_order(rank, rows, None), passes
        if not self.regroups:
            ranks = [self._in_order(each, rows, sizes) for each in range(self.ranks)]
            return ranks[rank], max(map(len, ranks))
        costs = Costs(sizes, self.costing)
        if self.budget.tokens:
            return self._deal(rank, costs, self._within_tokens(costs, self.budget.tokens))
        if costs.is_padded:
            counts = [len(cut) for each in range(self.ranks) for cut in self._in_order(each, rows, None)]
            return self._deal(rank, costs, in_runs(_longest_first(costs), sorted(counts)))
        own = _even(costs, list(range(rows)), self._counts(rows))[rank]
        return self._in_turn(costs, _even(costs, own, list(map(len, self.cut([1] * len(own)))))), passes

    def _counts(self, groups: int) -> list[int]:
        return [len(self.share(rank, groups)) for rank in range(self.ranks)]

    def _in_order(self, rank: int, rows: int, sizes: np.ndarray | None) -> Bins:
        share = self.share(rank, rows)
        cuts = self.cut([1] * len(share), None if sizes is None else sizes[share.start : share.stop])
        return [[share[position] for position in cut] for cut in cuts]

    def _deal(self, rank: int, costs: Costs, micro_batches: Bins) -> tuple[Bins, int]:
        """Whole micro-batches, so that the ranks have about equal work."""
        counts = self._counts(len(micro_batches))
        own = balanced(np.array([costs.work(rows) for rows in micro_batches]), counts)[rank]
        return self._in_turn(costs, [micro_batches[number] for number in own]), counts[0]

    def _in_turn(self, costs: Costs, micro_batches: Bins) -> Bins:
        """Sharded ranks wait for each other in every pass, so each begins with its fullest."""
        in_order = sorted(map(sorted, micro_batches))
        return sorted(in_order, key=costs.work, reverse=True) if self.ranks > 1 else in_order

    def _within_tokens(self, costs: Costs, budget: int) -> Bins:
        """Few micro-batches, the same number for each rank, and none fuller than that number needs."""

        def within(capacity: int) -> Bins:
            if costs.is_padded:
                return next_fit(_longest_first(costs), costs.sides, capacity, padded=True)
            return first_fit(costs.tokens, costs.families, capacity)

        best = within(budget)
        wanted = min(len(costs.tokens), self.ranks * math.ceil(len(best) / self.ranks))
        low, high = int(costs.tokens.sum()) // wanted, min(budget, max(map(costs.memory, best)))
        while wanted > 1 and high - low > max(1, high // 256):
            middle = (low + high) // 2
            if len(found := within(middle)) <= wanted:
                best, high = found, middle
            else:
                low = middle
        while len(best) < wanted:
            fullest = max((rows for rows in best if len(rows) > 1), key=costs.memory)
            best.remove(fullest)
            best += [fullest[::2], fullest[1::2]]
        return best


def _even(costs: Costs, rows: list[int], counts: list[int]) -> Bins:
    """Sets of `counts` of these rows, with about equal work."""
    if len(counts) <= 1:
        return in_runs(rows, counts)
    bins = balanced(costs.own[rows], counts, costs.families[rows], costs.prefixes)
    return [[rows[number] for number in numbers] for numbers in bins]


def _longest_first(costs: Costs) -> list[int]:
    return np.argsort(-costs.tokens, kind="stable").tolist()
