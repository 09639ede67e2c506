"""Make the loader that a data set needs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from toolkit.loader.ahead import AheadLoader
from toolkit.loader.costs import Costing
from toolkit.loader.data import PackedStream, data_info, indexed_length
from toolkit.loader.indexed import IndexedLoader
from toolkit.loader.loader import Loader, LoaderOptions
from toolkit.loader.planner import Budget, MicroBatchPlanner
from toolkit.loader.splitter import Collate, Splitter
from toolkit.loader.streamed import DataRanks, StreamedLoader


@dataclass
class Batching:
    """How rows become micro-batches. Training and evaluation share it."""

    ranks: DataRanks
    collate: Collate | None
    weigh: Callable[[Any], float]
    collates_ahead: bool
    costing: Costing = Costing.PADDED
    least_passes: int = 1
    """A step is cut into so many, where no budget is given."""

    def open(self, data: Any, options: LoaderOptions, budget: Budget, regroups: bool = False) -> Loader:
        """With `regroups`, rows whose sizes are known go to ranks and micro-batches by their cost, and not in order."""
        info, is_indexed = data_info(data), indexed_length(data) is not None
        if info.endless and options.resumable:
            options.plan.refuse_endless_epochs()
        rows_per_rank = math.ceil(options.plan.full_batch_size / self.ranks.data_size)
        budget = budget.for_rows_of(info.seq_len).for_passes(self.least_passes, rows_per_rank)
        splitter = Splitter(
            data if is_indexed else None,
            self.collate or default_collate,
            MicroBatchPlanner(self.ranks.data_size, budget, self.costing, regroups),
            self.ranks.data_rank,
            options.seed,
            collates=self.collates_ahead and (info.has_sizes or not budget.tokens),
        )
        if is_indexed:
            return IndexedLoader(data, splitter, options)
        if isinstance(data, PackedStream) and options.resumable:
            return AheadLoader(data, splitter, options, self.ranks, self.weigh)
        return StreamedLoader(data, splitter, options, self.ranks, self.weigh)
