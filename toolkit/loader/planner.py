"""Decide which rows go to which rank, and into which micro-batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class MicroBatchPlanner:
    """Its unit is a group of rows that stay together. It knows a group by its number and its cost, such as its rows."""

    ranks: int
    budget: int | None
    """The most that a micro-batch may cost. None: a rank's whole share."""

    def share(self, rank: int, groups: int) -> range:
        """Which of a step's groups a rank gets, in order and as evenly as can be. The last ranks may get none."""
        each, more = divmod(groups, self.ranks)
        first = rank * each + min(rank, more)
        return range(first, first + each + (1 if rank < more else 0))

    def cut(self, costs: Sequence[int]) -> list[list[int]]:
        """The groups of each of one rank's micro-batches. A group that is over the budget goes alone."""
        micro_batches: list[list[int]] = []
        room = 0.0
        for number, cost in enumerate(costs):
            if not micro_batches or cost > room:
                micro_batches.append([])
                room = self.budget or math.inf
            micro_batches[-1].append(number)
            room -= cost
        return micro_batches
