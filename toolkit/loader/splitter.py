"""Load and collate one rank's part of a step."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from toolkit import seeds
from toolkit.loader.costs import Sides, sizes_of
from toolkit.loader.data import data_info
from toolkit.loader.planner import MicroBatchPlanner
from toolkit.loader.rows import Dealt, MicroBatch, Row, Share

Collate = Callable[[list[Any]], Any]


@dataclass
class Splitter:
    """It is what a loader worker receives, and so holds no process group and no task."""

    data: Any
    """None for an iterable, whose items are the rows themselves."""
    collate: Collate
    planner: MicroBatchPlanner
    rank: int
    seed: int
    collates: bool = True
    """False where the task prepares the rows first, or has to count their tokens."""
    seeds_generators: bool = True
    """False in a thread, which must leave the global generators to the step that is running."""

    @property
    def has_peers(self) -> bool:
        return self.planner.ranks > 1

    def deal(self, items: Sequence[Any], rank: int) -> dict[int, Any]:
        """A rank's part of an iterable's step, by its places."""
        return {place: items[place] for place in self.planner.share(rank, len(items))}

    def load_step(self, dealt: Dealt) -> Share:
        items, sizes = dealt.items, None
        if self.collates and self.planner.uses_sizes and (info := data_info(self.data)).has_sizes:
            sizes = info.sizes(list(items.values()))
        planned, passes = self.planner.plan(self.rank, dealt.size, sizes)
        micro_batches: list[MicroBatch] = []
        rows: list[Row] = []
        for places in planned:
            loaded = self.load([items[place] for place in places], dealt.step, places)
            if self.collates:
                micro_batches.append(MicroBatch(places, loaded))
            else:
                rows += map(Row, places, loaded)
        return Share(dealt, micro_batches, rows, passes, {} if self.data is None else items)

    def load(self, items: Sequence[Any], step: int = 0, places: Sequence[int] = ()) -> Any:
        """The items as a batch, or as a list of rows where they are collated later."""
        places = places or range(len(items))
        seed = seeds.derive(self.seed, "batch", step, places[0])
        with seeds.seeded(seed) if self.seeds_generators else nullcontext():
            rows = self.read(items, step, places)
            return self.collate(rows) if self.collates else rows

    def read(self, items: Sequence[Any], step: int, places: Sequence[int]) -> list[Any]:
        """It reseeds the global generators for each row, so that augmentation ignores the split."""
        if self.data is None:
            return list(items)
        if hasattr(self.data, "__getitems__"):
            return self.data.__getitems__(list(items))
        rows = []
        for place, index in zip(places, items, strict=True):
            seeds.reseed(seeds.derive(self.seed, "row", step, place))
            rows.append(self.data[index])
        return rows

    def collate_groups(
        self, step: int, groups: Sequence[Sequence[Row]], measure: Callable[[Any], Sides]
    ) -> list[MicroBatch]:
        """This rank's micro-batches, from rows that were not collated ahead. `measure` takes a batch."""
        micro_batches, begun, sizes = [], Counter[int](), None
        if self.planner.budget.tokens:
            sizes = sizes_of([measure(self.collate_rows(step, group).batch) for group in groups])
        for numbers in self.planner.cut([len(group) for group in groups], sizes):
            rows = [row for number in numbers for row in groups[number]]
            micro_batches.append(self.collate_rows(step, rows, repeat=begun[rows[0].place]))
            begun[rows[0].place] += 1
        return micro_batches

    def collate_rows(self, step: int, rows: Sequence[Row], repeat: int = 0) -> MicroBatch:
        with seeds.seeded(seeds.derive(self.seed, "batch", step, rows[0].place, repeat)):
            return MicroBatch([row.place for row in rows], self.collate([row.data for row in rows]), repeat=repeat)

    def spare(self, step: int, items: Sequence[Any], weigh: Callable[[Any], float]) -> Any:
        """An item for a filler. It has weight if any has, so that its loss is finite."""
        return next((item for item in items if weigh(self.load([item], step))), items[0])
