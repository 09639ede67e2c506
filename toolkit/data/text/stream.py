"""Rows read, tokenized and shuffled as the run goes, with a state that resumes exactly."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count, islice
from typing import Any, NamedTuple

import numpy as np

from toolkit.console import log, plural
from toolkit.data.ids import Chunk, has_marks
from toolkit.data.mixture import planned_rows, take_turns
from toolkit.data.origin import Origin
from toolkit.data.readers.records import MOST_UNREAD, Omissions, unread_note
from toolkit.data.readers.shards import TOKENS, FileShard, Shard
from toolkit.data.readers.sources import Source, reading
from toolkit.data.rows import Row, make_row
from toolkit.data.text.documents import Encoder, batched, documents
from toolkit.errors import UsageError
from toolkit.loader.order import permute
from toolkit.loader.plan import Plan
from toolkit.retries import retried
from toolkit.seeds import derive

_THREADS = 4  # That read ahead, for all of a stream's sources together.
PAUSES = (0.5, 2.0, 8.0, 30.0, 120.0)  # Seconds before each retry of a failed read.


class Stop(NamedTuple):
    """One shard on a lane's route."""

    number: int
    """The source's, in the mixture."""
    source: Source
    encoder: Encoder
    shard: Shard
    held_out: int = 0
    """Tokens at its start that belong to the validation set."""
    copies: frozenset[bytes] = frozenset()
    """That set's documents, marked, which are not trained on wherever they come again."""


class _Rows(list[bytes]):
    """A snapshot that nothing changes, so that the loop's copy of each step's state need not go row by row."""

    def __deepcopy__(self, memo: Any) -> "_Rows":
        return self


def read_chunks(stop: Stop, skip: int = 0, quiet: bool = False) -> Iterator[Chunk]:
    """A shard's tokens, after the first `skip` chunks. A read that fails begins again, and skips what it gave."""
    reader: Iterator[Chunk] | None = None

    def next_chunk() -> Chunk | None:
        nonlocal reader
        current, reader = reader or _chunks(stop, skip, quiet), None
        chunk = next(current, None)
        reader = current  # Only one that has not failed is kept.
        return chunk

    while chunk := retried(next_chunk, f"Reading {stop.shard.name}", PAUSES, final=UsageError):
        skip += 1
        yield chunk


def _chunks(stop: Stop, skip: int, quiet: bool) -> Iterator[Chunk]:
    """The chunks that are skipped are read again, but not tokenized."""
    config = stop.source.config
    omitted = Omissions(config.skip_broken)
    with reading(stop.shard, config, passing=True):
        found = documents(stop.shard, config, stop.encoder.vocabulary, omitted)
        for batch in islice(batched(stop.encoder.parts(found)), skip, None):
            _note_unread(stop.source, omitted, quiet)
            yield stop.encoder.encode(batch)
    if omitted.describe() and not quiet:
        log.warning("%s: skipped %s.", stop.shard.name, omitted.describe())


def _note_unread(source: Source, omitted: Omissions, quiet: bool) -> None:
    """The summary has those of a stream's start. Any that come later get a line."""
    if new := omitted.unread - source.unread if len(source.unread) < MOST_UNREAD else set():
        source.unread = source.unread | new
        if not quiet:
            log.info("%s: %s.", source.label, unread_note(new))


def marked(chunk: Chunk) -> np.ndarray:
    """The tokens with each document's first one inverted, which keeps the borders in a single array."""
    tokens = chunk.tokens.copy()
    starts = chunk.starts[chunk.starts < len(tokens)]
    tokens[starts] = ~tokens[starts]
    return tokens


def unmarked(tokens: np.ndarray) -> Chunk:
    return Chunk(np.where(tokens < 0, ~tokens, tokens), np.flatnonzero(tokens < 0))


def without_left_out(tokens: np.ndarray) -> np.ndarray:
    """Marked tokens without those that only hold a place."""
    chunk = unmarked(tokens)
    return marked(chunk.kept()) if has_marks(chunk.tokens) else tokens


def without_copies(tokens: np.ndarray, copies: frozenset[bytes]) -> tuple[np.ndarray, int]:
    """Marked tokens without the documents that are among `copies`, and how many those were."""
    pieces = np.split(tokens, np.flatnonzero(tokens < 0)) if copies else [tokens]
    kept = [piece for piece in pieces if not copies or piece.tobytes() not in copies]
    return tokens if len(kept) == len(pieces) else np.concatenate([tokens[:0], *kept]), len(pieces) - len(kept)


class Lane:
    """Shards in a seeded order, packed into rows, through a shuffle buffer. A row is kept as bytes: source, tokens."""

    def __init__(
        self, route: Sequence[Stop], seq_len: int, size: int, seed: int | None, pool: ThreadPoolExecutor
    ) -> None:
        self._pool = pool
        self.route, self.seq_len, self.size, self.seed = route, seq_len, 1 if seed is None else size, seed
        self.begin(0)

    def begin(self, epoch: int) -> None:
        place = {"shard": 0, "chunks": 0, "tokens": 0, "remainders": {}}
        self.load_state_dict({"epoch": epoch, "place": place, "waiting": [], "buffer": [], "drawn": 0})

    def state_dict(self) -> dict[str, Any]:
        rows = {"waiting": _Rows(self.waiting), "buffer": _Rows(self.buffer)}
        return {"epoch": self.epoch, "place": self.place, "drawn": self.drawn, **rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.place, self.drawn = state["epoch"], state["place"], state["drawn"]
        self.waiting, self.buffer = list(state["waiting"]), list(state["buffer"])
        self._reader = _ahead(self._read(self.epoch, **self.place), self._pool)

    def draw(self) -> bytes | None:
        """The next row; None at the end of the pass."""
        while len(self.buffer) < self.size:
            if self.waiting:
                self.buffer.append(self.waiting.pop())
            elif read := next(self._reader, None):
                self.waiting, self.place = read[0][::-1], read[1]
            else:
                break
        if not self.buffer:
            return None
        index = derive(self.seed or 0, self.epoch, self.drawn) % len(self.buffer)
        self.buffer[index], self.buffer[-1] = self.buffer[-1], self.buffer[index]
        self.drawn += 1
        return self.buffer.pop()

    def _read(
        self, epoch: int, shard: int, chunks: int, tokens: int, remainders: dict[int, bytes]
    ) -> Iterator[tuple[list[bytes], dict[str, Any]]]:
        """Each chunk's rows, with the place after it."""
        order = np.arange(len(self.route))
        if self.seed is not None:
            order = permute(order, len(order), derive(self.seed, "shards", epoch))
        for number in range(shard, len(order)):
            stop, left_out = self.route[order[number]], 0
            trained = 0
            if isinstance(stop.shard, FileShard) and stop.shard.format in TOKENS:  # Reading ids again costs nothing.
                trained, chunks, tokens = tokens, 0, 0
            for chunk in read_chunks(stop, chunks):
                if tokens + len(chunk.tokens) <= trained:
                    chunks, tokens = chunks + 1, tokens + len(chunk.tokens)
                    continue
                fresh = marked(chunk)
                kept = fresh[max(0, stop.held_out - tokens, trained - tokens) :]
                if len(kept) and max(tokens, trained) <= stop.held_out and kept[0] >= 0:
                    kept[0] = ~kept[0]  # What follows the held-out part starts a document of its own.
                kept, copies = without_copies(without_left_out(kept), stop.copies)
                chunks, tokens, left_out = chunks + 1, tokens + len(fresh), left_out + copies
                ids = np.concatenate([np.frombuffer(remainders.get(stop.number, b""), np.int32), kept])
                begins = range(0, len(ids) - self.seq_len, self.seq_len)
                remainders = {**remainders, stop.number: ids[len(begins) * self.seq_len :].tobytes()}
                rows = [np.int32(stop.number).tobytes() + ids[at : at + self.seq_len + 1].tobytes() for at in begins]
                yield rows, {"shard": number, "chunks": chunks, "tokens": tokens, "remainders": remainders}
            if left_out:
                log.warning("%s: skipped %s.", stop.shard.name, plural(left_out, "document| equal to a held-out one"))
            chunks = tokens = 0
        last = [np.int32(index).tobytes() + rest for index, rest in sorted(remainders.items()) if len(rest) > 4]
        yield last, {"shard": len(order), "chunks": 0, "tokens": 0, "remainders": {}}


def _ahead(items: Iterator[Any], pool: ThreadPoolExecutor) -> Iterator[Any]:
    """The same items, each made in another thread while the one before it is in use."""
    coming = pool.submit(next, items, None)
    try:
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        wait([coming])


class Stream:
    """Sources without weights share one lane, which has passes. Weighted ones each cycle in a lane of their own."""

    origin: Origin

    def __init__(
        self, routes: Sequence[Sequence[Stop]], seq_len: int, buffer: int, seed: int | None, identity: dict[str, Any]
    ) -> None:
        self.sources, self.seq_len = [route[0].source for route in routes], seq_len
        self.weights = [source.config.weights for source in self.sources if source.config.weights]
        self.endless = bool(self.weights)
        self.identity = {**identity, "weighted": self.endless, "shuffle_buffer": buffer}
        lanes = routes if self.endless else [[stop for route in routes for stop in route]]
        seeds = [None if seed is None else derive(seed, "lane", index) for index in range(len(lanes))]
        pool = ThreadPoolExecutor(min(len(lanes), _THREADS), "stream")
        self.lanes = [Lane(lane, seq_len, buffer, own, pool) for lane, own in zip(lanes, seeds, strict=True)]
        self.turns: dict[str, Any] = {"offset": 0}
        self._epoch, self._step, self._loaded = 0, 1, False

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def set_step(self, step: int) -> None:
        self._step = step

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": [lane.state_dict() for lane in self.lanes], "turns": self.turns}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.turns, self._loaded = state["turns"], True
        for lane, own in zip(self.lanes, state["lanes"], strict=True):
            lane.load_state_dict(own)

    def __iter__(self) -> Iterator[Row]:
        loaded, self._loaded = self._loaded, False
        if not loaded or not (self.endless or self.lanes[0].epoch == self._epoch):
            self.turns = {"offset": 0}
            for lane in self.lanes:
                lane.begin(self._epoch)
        return map(self._row, (self._blended() for _ in count()) if self.endless else iter(self.lanes[0].draw, None))

    def _blended(self) -> bytes:
        sources, _, self.turns = take_turns(self.turns, 1, self.weights, self._step)
        lane, source = self.lanes[sources[0]], self.sources[sources[0]]
        if (row := lane.draw()) is None:
            lane.begin(lane.epoch + 1)
            if (row := lane.draw()) is None:
                raise UsageError(f"{source.flag}: {source.label} is empty: it holds no text. Check the file.")
        return row

    def _row(self, stored: Any) -> Row:
        values = np.frombuffer(stored, np.int32)
        row = make_row(*unmarked(values[1:]))
        return {**row, "source": int(values[0])} if len(self.sources) > 1 else row

    def describe_run(self, plan: Plan, last_step: int | None) -> str:
        rows = planned_rows(self.weights, plan, last_step or 1) if self.weights else None
        lines = []
        for index, source in enumerate(self.sources):
            share = "" if rows is None else f"{rows[index] / rows.sum():.1%} of the rows, from "
            unread = f" ({unread_note(source.unread)})" if source.unread else ""
            lines.append(f"{source.name}: {share}" * (len(self.sources) > 1) + f"{source.label}, streamed{unread}")
        return "\n".join(lines)
