"""The micro-batches that a dry run tries: the fullest that a run could meet, and a usual one."""

from collections.abc import Sequence
from functools import cached_property

from toolkit.core.task import Task
from toolkit.errors import UsageError
from toolkit.loader.costs import Costs, Sides, sizes_of
from toolkit.loader.rows import MicroBatch, Row
from toolkit.loader.splitter import Splitter

Group = list[Row]


class TrialRows:
    """`groups` are a sample of the data, as the task has prepared it. A rank has `per_rank` rows in a step."""

    def __init__(self, task: Task, splitter: Splitter, groups: list[Group], per_rank: int) -> None:
        self.task, self.splitter, self.groups, self.per_rank = task, splitter, groups, per_rank
        self.budget = splitter.planner.budget
        self._most_rows = min(self.budget.rows or per_rank, per_rank)
        self.per_pass = sum(map(len, self.worst())) if self.budget.tokens and groups else self._most_rows
        """Under a budget of tokens, of the longest rows."""

    def collate(self, groups: Sequence[Group], step: int = 0) -> MicroBatch:
        return self.splitter.collate_rows(step, [row for group in groups for row in group])

    @cached_property
    def _measured(self) -> list[tuple[int, float, Sides]]:
        task, batches = self.task, (self.collate([group]).batch for group in self.groups)
        return [(task.tokens(batch), float(task.weight(batch)), task.padded_tokens(batch)) for batch in batches]

    @cached_property
    def sizes(self) -> list[tuple[int, float]]:
        """The tokens and the weight of each group."""
        return [(tokens, weight) for tokens, weight, _ in self._measured]

    @cached_property
    def _costs(self) -> Costs:
        return Costs(sizes_of([sides for _, _, sides in self._measured]), self.task.costing)

    def tokens_in(self, groups: Sequence[Group]) -> int:
        return sum(self.task.padded_tokens(self.collate(groups).batch))

    @cached_property
    def _longest(self) -> tuple[int, int]:
        """The groups that are, by input and by target. A batch is padded to both, which may be in different rows."""
        if not self.groups:
            raise UsageError("prepare_step kept none of the rows that a dry run gave it. Set --micro_batch_size.")
        sizes = self.sizes
        usable = [number for number, (_, weight) in enumerate(sizes) if weight] or [0]
        by_input = max(usable, key=lambda number: sizes[number])
        by_target = max(usable, key=lambda number: (sizes[number][1], sizes[number][0]))
        return by_input, by_target

    def _groups_in(self, rows: int) -> int:
        return max(1, rows // len(self.groups[self._longest[0]]))

    @property
    def longest_tokens(self) -> int:
        return self.sizes[self._longest[0]][0]

    def worst(self, rows: int | None = None) -> list[Group]:
        """The fullest micro-batch, or one of so many rows."""
        (by_input, by_target), count = self._longest, self._groups_in(rows or self._most_rows)
        longest = [by_target if number == 1 else by_input for number in range(count)]
        shorter = sorted(range(len(self.groups)), key=self.sizes.__getitem__, reverse=True)
        return self._within_budget(longest + shorter, count)

    def densest(self, tokens: int) -> list[Group]:
        """The micro-batch of so many tokens that has the most targets. The longest rows may be nearly all prompt."""
        most = self._groups_in(self.per_rank * self.splitter.planner.ranks)
        counts = [max(1, min(most, tokens // max(1, own))) for own in self._costs.tokens.tolist()]
        best = max(range(len(counts)), key=lambda number: counts[number] * self.sizes[number][1])
        return [self.groups[best]] * counts[best]

    def usual(self, with_longest: bool = False) -> list[Group]:
        count = self._groups_in(self._most_rows)
        spread = [len(self.groups) - 1 - number * len(self.groups) // count for number in range(count)]
        return self._within_budget([self._longest[0], *spread] if with_longest else spread, count)

    def _within_budget(self, numbers: list[int], count: int) -> list[Group]:
        """The first `count` of these groups that fit into one micro-batch."""
        taken = numbers[:count]
        if self.budget.tokens:
            costs, taken = self._costs, numbers[:1]
            for number in numbers[1:]:
                if len(taken) < count and costs.memory([*taken, number]) <= self.budget.tokens:
                    taken.append(number)
        return [self.groups[number] for number in taken]
