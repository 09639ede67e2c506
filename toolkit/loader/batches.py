"""Form each step's rows, then split them over ranks and micro-batches, unevenly if need be."""

import atexit
import gc
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from toolkit import seeds
from toolkit.distributed.layout import Layout
from toolkit.loader import iterables
from toolkit.loader.data import indexed_length
from toolkit.loader.order import Cursor, Epochs, Order

Collate = Callable[[list[Any]], Any]


@dataclass
class Share:
    """One rank's part of one step."""

    step: int
    batches: list[tuple[int, Any]]
    """Each micro-batch, with the place of its first row in the step."""
    passes: int
    """How many forward passes every rank makes."""
    candidates: Sequence[Any]
    """Rows of the step, or their indices, from which a filler can be made."""
    cursor: Cursor
    rows: dict[int, list[int]]
    """By each micro-batch's place, its rows: their indices where the data is `indexed`, or else their places."""
    indexed: bool


@dataclass
class Splitter:
    """Loads a rank's micro-batches. It is what a loader worker receives, and so holds no process group."""

    data: Any
    collate: Collate
    rank: int
    ranks: int
    micro: int | None
    seed: int

    def bounds(self, rows: int, rank: int) -> range:
        share, extra = divmod(rows, self.ranks)
        start = rank * share + min(rank, extra)
        return range(start, start + share + (rank < extra))

    def share(self, step: int, rows: int, mine: Sequence[Any], candidates: Sequence[Any], cursor: Cursor) -> Share:
        largest, start = len(self.bounds(rows, 0)), self.bounds(rows, self.rank).start
        size = self.micro or largest
        batches = [(start + at, self.load(step, start + at, mine[at : at + size])) for at in range(0, len(mine), size)]
        names = range(start, start + len(mine)) if self.data is None else mine
        named = {place: list(names[place - start : place - start + size]) for place, _ in batches}
        return Share(step, batches, -(-largest // size), candidates, cursor, named, self.data is not None)

    def load(self, step: int, place: int, items: Sequence[Any]) -> Any:
        """Collate rows; where the data is indexed, `items` are their indices."""
        with seeds.seeded(seeds.derive(self.seed, "batch", step, place)):
            if self.data is None:
                return self.collate(list(items))
            if hasattr(self.data, "__getitems__"):
                return self.collate(self.data.__getitems__(list(items)))
            rows = []
            for offset, index in enumerate(items):  # Seeded by row, so that augmentation ignores the split.
                seeds.reseed(seeds.derive(self.seed, "row", step, place + offset))
                rows.append(self.data[index])
            return self.collate(rows)

    def __getitem__(self, job: tuple[int, list[int], Cursor]) -> Share:
        step, indices, cursor = job
        mine = self.bounds(len(indices), self.rank)
        return self.share(step, len(indices), indices[mine.start : mine.stop], indices, cursor)


class Feed:
    """The steps of one data set. `cursor` is that of the last step trained on, however far loading has run ahead."""

    def __init__(
        self,
        data: Any,
        collate: Collate | None,
        weigh: Callable[[Any], float],
        layout: Layout,
        *,
        sizes: Callable[[int], int],
        micro: int | None,
        seed: int,
        shuffle: bool,
        workers: int,
        limit: int | None = None,
        resumable: bool = True,
    ) -> None:
        self._checks_order = resumable and not hasattr(data, "identity")  # Data with an identity vouches for its order.
        self.data, self.weigh, self.layout = data, weigh, layout
        self.sizes, self.workers, self.limit, self.seed = sizes, workers, limit, seed
        self.length = indexed_length(data)
        self.order: Order | None = None
        if self.length is not None:
            own = data.row_order(seed, shuffle) if hasattr(data, "row_order") else None
            self.order = own or Epochs(min(self.length, limit or self.length), seed, shuffle)
        indexed = data if self.order else None
        self.splitter = Splitter(indexed, collate or default_collate, layout.data_rank, layout.data_ranks, micro, seed)
        self.start: Cursor = {"epoch": 0, "offset": 0}
        if not self.order and layout.world.is_main:
            self.start["state"] = iterables.snapshot(data)
        self._shares: Generator[Share, None, None] | None = None
        self._hand: Any = None
        self.seek(0, self.start)

    def seek(self, step: int, cursor: Cursor) -> None:
        """Go on with the step after `step`."""
        self._close()
        self.step, self.cursor = step, cursor
        self._pending: Share | None = None

    def peek(self) -> Share:
        """The next step's share. It stays the next until `advance`."""
        if self._pending is None:
            shares, self._shares = self._shares or (self._indexed(self.order) if self.order else self._streamed()), None
            self._pending = next(shares)
            self._shares = shares  # Only now: a generator that has raised is finished, and must be made anew.
        return self._pending

    def advance(self) -> bool:
        """Count the next step as trained on. Returns whether the data's `blend` changed with it."""
        share, self._pending, before = self.peek(), None, self.cursor.get("blend")
        self.step, self.cursor = share.step, share.cursor
        return before is not None and before != self.cursor.get("blend")

    def sample(self, limit: int) -> list[Any]:
        """Rows to judge sizes by, for `splitter.load`: the longest known and an even spread, or an iterable's next."""
        if self.length:
            known = self.data.longest_rows() if hasattr(self.data, "longest_rows") else []
            return [*known, *range(0, self.length, -(-self.length // limit))]
        self.peek()
        return [*self._hand[2], *self._hand[3]][:limit]

    def resize(self, micro: int) -> None:
        """Split steps into micro-batches of another size. Rows already taken from an iterable are kept."""
        self.splitter.micro = micro
        self.rest()
        if self._pending:
            self._pending = self.splitter.share(*self._hand)

    def rest(self) -> None:
        """End the loader workers. An iterable is left open, since finding its place again can be slow."""
        if self.order:
            self.seek(self.step, self.cursor)

    def filler(self, share: Share) -> Any:
        """A batch for a pass that only keeps this rank in step. It has weight if any can, so its loss is finite."""
        for candidate in share.candidates:
            if self.weigh(batch := self.splitter.load(share.step, 0, [candidate])):
                break
        return batch

    def _close(self) -> None:
        if self._shares:
            self._shares.close()
        self._shares = None

    def _indexed(self, order: Order) -> Generator[Share, None, None]:
        def jobs(cursor: Cursor, first: int) -> Iterator[tuple[int, list[int], Cursor]]:
            for step in count(first):
                indices, cursor = order.take(cursor, self.sizes(step), step)
                yield step, indices.tolist(), cursor

        if not self.workers:
            yield from map(self.splitter.__getitem__, jobs(self.cursor, self.step + 1))
            return
        loader: Any = DataLoader(
            self.splitter,  # type: ignore[arg-type]
            batch_size=None,
            sampler=jobs(self.cursor, self.step + 1),
            num_workers=self.workers,
            collate_fn=_unchanged,
            worker_init_fn=_start_worker,
            generator=torch.Generator(),  # Or starting the loader would draw from the global one.
        )
        shares = iter(loader)
        atexit.register(shares._shutdown_workers)  # They ignore the SIGTERM that Python's own exit relies on.
        try:
            yield from shares
        finally:
            atexit.unregister(shares._shutdown_workers)
            shares._shutdown_workers()

    def _streamed(self) -> Generator[Share, None, None]:
        """The main process reads and deals the rows out, so no two ranks can disagree on them or on their end."""
        world, splitter = self.layout.world, self.splitter
        reader = iterables.Reader(self.data, self.start.get("state"), self.seed, self.limit, self._checks_order)
        steps = reader.steps(self.sizes, self.step + 1, self.cursor)
        for step in count(self.step + 1):
            hands, own = None, None
            if world.is_main:
                rows, own = next(steps)
                cursor = {key: value for key, value in own.items() if key != "state"}
                spare = rows[:1]
                if world.size > 1:
                    spare = [next((row for row in rows if self.weigh(splitter.load(step, 0, [row]))), rows[0])]
                bounds = (splitter.bounds(len(rows), rank // self.layout.tensor) for rank in range(world.size))
                hands = [(len(rows), rows[each.start : each.stop], spare, cursor) for each in bounds]
            total, mine, spare, cursor = world.scatter(hands)
            self._hand = (step, total, mine, spare, own or cursor)
            yield splitter.share(*self._hand)


def _unchanged(share: Any) -> Any:
    return share


def _start_worker(worker: int) -> None:
    gc.enable()  # The trainer may have turned it off for itself before the fork.
    # A launcher signals the whole process tree, and a dead worker would crash the trainer before it has saved.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
