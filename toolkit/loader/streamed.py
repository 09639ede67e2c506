"""Iterable data. The main process reads and deals the rows out, so no two ranks can disagree on them or their end."""

from collections.abc import Callable, Generator, Sequence
from itertools import count
from typing import Any, Protocol, TypeVar

from toolkit.loader import iterables
from toolkit.loader.loader import Loader, LoaderOptions
from toolkit.loader.order import Cursor
from toolkit.loader.rows import Dealt, Share
from toolkit.loader.splitter import Splitter

T = TypeVar("T")


class DataRanks(Protocol):
    """All that loading knows of the layout."""

    data_rank: int
    data_size: int
    is_main: bool

    def scatter_data_ranks(self, values: Sequence[T] | None) -> T: ...


class StreamedLoader(Loader):
    def __init__(
        self, data: Any, splitter: Splitter, options: LoaderOptions, ranks: DataRanks, weigh: Callable[[Any], float]
    ) -> None:
        start: Cursor = {"epoch": 0, "offset": 0}
        if ranks.is_main:
            start["state"] = iterables.snapshot(data)
        super().__init__(data, splitter, options, start)
        self._ranks, self._weigh = ranks, weigh
        self._rows: list[Any] = []
        """On the main process, all those of the step that was read last."""

    def sample(self, limit: int) -> list[Any]:
        self.peek()
        copies = [self._rows[:limit]] * self._ranks.data_size if self._ranks.is_main else None
        return self._ranks.scatter_data_ranks(copies)

    def stop_workers(self) -> None:
        """The iterable is left open, since finding its place again can be slow."""

    def _read(self) -> Generator[Share, None, None]:
        options = self.options
        checks_order = options.resumable and self.info.identity is None  # Data with an identity vouches for its order.
        reader = iterables.Reader(self.data, self.start.get("state"), options.seed, options.limit, checks_order)
        steps = reader.steps(self.plan.batch_size, self.step + 1, self.cursor)
        for step in count(self.step + 1):
            if self._ranks.is_main:
                self._rows, cursor = next(steps)
                dealt = self._ranks.scatter_data_ranks(self._deal(step, self._rows, cursor))._replace(cursor=cursor)
            else:
                dealt = self._ranks.scatter_data_ranks(None)
            yield self.splitter.load_step(dealt)

    def _deal(self, step: int, rows: list[Any], cursor: Cursor) -> list[Dealt]:
        splitter = self.splitter
        spares = [self._spare(step, rows)] if splitter.has_peers and splitter.collates else []
        position = {key: value for key, value in cursor.items() if key != "state"}  # The state may be large.
        ranks = range(self._ranks.data_size)
        return [Dealt(step, len(rows), splitter.deal(rows, rank), spares, position) for rank in ranks]

    def _spare(self, step: int, rows: list[Any]) -> Any:
        return self.splitter.spare(step, rows, self._weigh)
