"""The toolkit's own streams, whose next steps are read and built in a thread while the device works.

While step n runs, every rank builds its part of step n + 1, and the main process reads step n + 2. Only the dealing is
left between steps, since it is a collective.
"""

from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import count
from typing import Any, NamedTuple

from toolkit.loader import iterables
from toolkit.loader.data import PackedStream
from toolkit.loader.order import Cursor
from toolkit.loader.rows import Dealt, Share
from toolkit.loader.splitter import Splitter
from toolkit.loader.streamed import StreamedLoader

_Read = tuple[list[bytes], Cursor]


class _Coming(NamedTuple):
    """A step that has been dealt, and is being built."""

    rows: list[bytes]
    """On the main process, those of all ranks."""
    cursor: Cursor
    splitter: Splitter
    share: Future[Share]


class AheadLoader(StreamedLoader):
    data: PackedStream
    _work: tuple[Future[Any], ...] = ()
    """What the thread was last given."""

    def sample(self, limit: int) -> list[Any]:
        return [self.data.unpack(row) for row in super().sample(limit)]

    def stop_workers(self) -> None:
        """What was read is kept, since finding its place again can be slow."""
        wait(self._work)

    def _read(self) -> Generator[Share, None, None]:
        options, first = self.options, self.step + 1
        state = self.start.get("state")
        reader = iterables.Reader(self.data, state, options.seed, options.limit, checks_order=False, packed=True)
        steps = reader.steps(self.plan.batch_size, first, self.cursor)
        coming: _Coming | None = None
        read: Future[_Read] | None = None
        with ThreadPoolExecutor(1, "steps") as thread:
            for step in count(first):
                if coming is None:
                    coming, read = self._receive(step, read or self._start(thread, steps), thread, steps, is_due=True)
                assert coming is not None
                current, coming = coming, None
                if not self.plan.is_reached(step, current.cursor):
                    coming, read = self._receive(step + 1, read, thread, steps, is_due=False)
                self._rows = current.rows
                yield self._finished(current)

    def _start(self, thread: ThreadPoolExecutor, steps: Iterator[_Read]) -> Future[_Read] | None:
        return thread.submit(next, steps) if self._ranks.is_main else None

    def _receive(
        self, step: int, read: Future[_Read] | None, thread: ThreadPoolExecutor, steps: Iterator[_Read], is_due: bool
    ) -> tuple[_Coming | None, Future[_Read] | None]:
        """Deal a step, and begin to build it and to read the next. A failed read is raised once its step `is_due`."""
        rows: list[bytes] = []
        dealt: Dealt | None
        if read is None:
            dealt = self._ranks.scatter_data_ranks(None)
        elif read.exception() and not is_due:
            dealt = self._ranks.scatter_data_ranks([None] * self._ranks.data_size)
        else:
            rows, cursor = read.result()
            parts = self._deal(step, rows, cursor)
            own = self._ranks.scatter_data_ranks(parts)
            dealt = own._replace(cursor=cursor)
        if dealt is None:
            return None, read
        splitter = replace(self.splitter, seeds_generators=False)
        if splitter.collate is not self.data.collate:  # The user's own may draw from the global generators.
            splitter.collates = False
        coming = _Coming(rows, dealt.cursor, splitter, thread.submit(self._build, splitter, dealt))
        read = None if self.plan.is_reached(step, dealt.cursor) else self._start(thread, steps)
        self._work = (coming.share, read) if read else (coming.share,)
        return coming, read

    def _spare(self, step: int, rows: list[Any]) -> Any:
        weighed = (row for row in rows if self._weigh(self.splitter.load([self.data.unpack(row)], step)))
        return next(weighed, rows[0])

    def _build(self, splitter: Splitter, dealt: Dealt) -> Share:
        rows = {place: self.data.unpack(row) for place, row in dealt.items.items()}
        spares = [self.data.unpack(row) for row in dealt.spares]
        return splitter.load_step(dealt._replace(items=rows, spares=spares))

    def _finished(self, coming: _Coming) -> Share:
        share = coming.share.result()
        if (coming.splitter.planner, coming.splitter.collates) == (self.splitter.planner, self.splitter.collates):
            return share
        return self.splitter.load_step(share.dealt)
