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

    def deal(self, costs: Sequence[int]) -> list[list[int]]:
        """The groups of each rank, in order and as evenly as that allows. The last ranks may get none."""
        shares, number, left = [], 0, sum(costs)
        for ranks_left in range(self.ranks, 0, -1):
            share, cost, target = [], 0, math.ceil(left / ranks_left)
            while number < len(costs) and (cost < target or ranks_left == 1):
                share.append(number)
                cost += costs[number]
                number += 1
            shares.append(share)
            left -= cost
        return shares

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

    def plan(self, costs: Sequence[int]) -> list[list[list[int]]]:
        """For each rank, the groups of each micro-batch."""
        plans = []
        for share in self.deal(costs):
            cuts = self.cut([costs[number] for number in share])
            plans.append([[share[position] for position in cut] for cut in cuts])
        return plans
