"""Make the loader that a data set needs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from toolkit.loader.ahead import AheadLoader
from toolkit.loader.data import PackedStream, data_info, indexed_length
from toolkit.loader.indexed import IndexedLoader
from toolkit.loader.loader import Loader, LoaderOptions
from toolkit.loader.planner import MicroBatchPlanner
from toolkit.loader.splitter import Collate, Splitter
from toolkit.loader.streamed import DataRanks, StreamedLoader


@dataclass
class Batching:
    """How rows become micro-batches. Training and evaluation share it."""

    ranks: DataRanks
    collate: Collate | None
    weigh: Callable[[Any], float]
    collates_ahead: bool

    def open(self, data: Any, options: LoaderOptions, micro_batch_size: int | None) -> Loader:
        if data_info(data).endless and options.resumable:
            options.plan.refuse_endless_epochs()
        is_indexed = indexed_length(data) is not None
        splitter = Splitter(
            data if is_indexed else None,
            self.collate or default_collate,
            MicroBatchPlanner(self.ranks.data_size, micro_batch_size),
            self.ranks.data_rank,
            options.seed,
            self.collates_ahead,
        )
        if is_indexed:
            return IndexedLoader(data, splitter, options)
        if isinstance(data, PackedStream) and options.resumable:
            return AheadLoader(data, splitter, options, self.ranks, self.weigh)
        return StreamedLoader(data, splitter, options, self.ranks, self.weigh)
