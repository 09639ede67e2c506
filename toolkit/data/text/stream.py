"""Rows read, tokenized and shuffled as the run goes, with a state that resumes exactly."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import numpy as np

from toolkit.console import log, plural
from toolkit.data.branching import RESTART, SourceName, say_sources, staying_sources
from toolkit.data.holdout import key_of_ids
from toolkit.data.ids import Chunk, kept_signed
from toolkit.data.mixture import describe_sources, planned_rows, take_turns, weights_of
from toolkit.data.origin import Origin
from toolkit.data.readers.records import MOST_UNREAD, Omissions, unread_note
from toolkit.data.readers.shards import TOKENS, Shard
from toolkit.data.readers.sources import Source, reading
from toolkit.data.rows import Row, collate_rows, make_row
from toolkit.data.text.documents import documents
from toolkit.data.text.encoder import Encoder, batched
from toolkit.data.text.unread import Unread, joined, pass_of, unread_by_source
from toolkit.errors import UsageError, some
from toolkit.loader.data import Earlier, PackedStream
from toolkit.loader.order import Cursor
from toolkit.loader.plan import Plan
from toolkit.retries import retried
from toolkit.seeds import derive

_THREADS = 4  # That read ahead, for all of a stream's sources together.
PAUSES = (0.5, 2.0, 8.0, 30.0, 120.0)  # Seconds before each retry of a failed read.


T = TypeVar("T")


class ShardReader(NamedTuple):
    """One shard of a stream, with what it takes to read it."""

    number: int
    """The source's, in the mixture."""
    source: Source
    encoder: Encoder
    shard: Shard
    held_out: int = 0
    """Tokens at its start that belong to the validation set."""
    copies: frozenset[int] = frozenset()
    """The keys of the run's held-out documents. They are not trained on wherever they come again."""

    def chunks(self, skip: int = 0, quiet: bool = False) -> Iterator[Chunk]:
        """Its tokens, after the first `skip` chunks. A read that fails begins again, and skips what it gave."""
        working: Iterator[Chunk] | None = None

        def next_chunk() -> Chunk | None:
            nonlocal working
            attempt = working or self._read(skip, quiet)
            working = None
            chunk = next(attempt, None)
            working = attempt
            return chunk

        while chunk := retried(next_chunk, f"Reading {self.shard.name}", PAUSES, final=UsageError):
            skip += 1
            yield chunk

    def _read(self, skip: int, quiet: bool) -> Iterator[Chunk]:
        """The chunks that are skipped are read again, but not tokenized."""
        config = self.source.config
        omitted = Omissions(config.skip_broken)
        with reading(self.shard, config, passing=True):
            found = documents(self.shard, config, self.encoder.vocabulary, omitted)
            for batch in islice(batched(self.encoder.parts(found)), skip, None):
                _note_unread(self.source, omitted, quiet)
                yield self.encoder.encode(batch)
        if not quiet:
            omitted.report(self.shard.name)


class _Rows(list[bytes]):
    """A snapshot that nothing changes, so that the loop's copy of each step's state need not go row by row."""

    def __deepcopy__(self, memo: object) -> "_Rows":
        return self


def _note_unread(source: Source, omitted: Omissions, quiet: bool) -> None:
    """The summary has those of a stream's start. Any that come later get a line."""
    new = omitted.unread - source.unread
    if new and len(source.unread) < MOST_UNREAD:
        source.unread = source.unread | new
        if not quiet:
            log.info("%s: %s.", source.label, unread_note(new))


def _without_copies(ids: np.ndarray, copies: frozenset[int]) -> tuple[np.ndarray, int]:
    """Signed ids without the documents that are among `copies`, and how many those were."""
    if not copies:
        return ids, 0
    pieces = np.split(ids, np.flatnonzero(ids < 0))
    kept = [piece for piece in pieces if key_of_ids(piece) not in copies]
    return np.concatenate([ids[:0], *kept]), len(pieces) - len(kept)


class Lane:
    """Shards in a seeded order, packed into rows, through a shuffle buffer. A row is kept as bytes: source, tokens."""

    def __init__(
        self, readers: Sequence[ShardReader], seq_len: int, size: int, seed: int | None, pool: ThreadPoolExecutor
    ) -> None:
        self.readers, self.seq_len, self.seed, self._pool = readers, seq_len, seed, pool
        self.size = 1 if seed is None else size
        self.begin(0)

    def begin(self, epoch: int) -> None:
        place = {"shard": 0, "chunks": 0, "tokens": 0, "remainders": {}}
        self.load_state_dict({"epoch": epoch, "place": place, "waiting": [], "buffer": [], "drawn": 0})

    def state_dict(self) -> dict[str, Any]:
        rows = {"waiting": _Rows(self.waiting), "buffer": _Rows(self.buffer)}
        return {"epoch": self.epoch, "place": self.place, "drawn": self.drawn, "rest": self.rest, **rows}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epoch, self.place, self.drawn = state["epoch"], state["place"], state["drawn"]
        self.waiting, self.buffer = list(state["waiting"]), list(state["buffer"])
        self.rest: bytes | None = state.get("rest")
        """In a pass that a branch has taken over, what was left of it then."""
        self._reader = _ahead(self._read(pass_of(state, len(self.readers), self.seed), **self.place), self._pool)

    def draw(self) -> bytes | None:
        """The next row; None at the end of the pass."""
        while len(self.buffer) < self.size:
            if self.waiting:
                self.buffer.append(self.waiting.pop())
            elif read := next(self._reader, None):
                rows, self.place = read
                self.waiting = rows[::-1]
            else:
                break
        if not self.buffer:
            return None
        index = derive(self.seed or 0, self.epoch, self.drawn) % len(self.buffer)
        self.buffer[index], self.buffer[-1] = self.buffer[-1], self.buffer[index]
        self.drawn += 1
        return self.buffer.pop()

    def _read(
        self, order: np.ndarray, shard: int, chunks: int, tokens: int, remainders: dict[int, bytes]
    ) -> Iterator[tuple[list[bytes], dict[str, Any]]]:
        """Each chunk's rows, with the place after it. `remainders` has each source's tokens that fill no row yet."""
        for number in range(shard, len(order)):
            reader = self.readers[order[number, 0]]
            if number > shard:
                chunks, tokens = order[number, 1:].tolist()
            taken, left_out = 0, 0
            if reader.shard.format in TOKENS:  # Reading ids again costs nothing, so their place is a count of tokens.
                taken, chunks, tokens = tokens, 0, 0
            for chunk in reader.chunks(skip=chunks):
                before = tokens
                chunks, tokens = chunks + 1, tokens + len(chunk.ids)
                if tokens <= taken:
                    continue
                new = chunk.signed()[max(0, reader.held_out - before, taken - before) :]
                if len(new) and max(before, taken) <= reader.held_out and new[0] >= 0:
                    new[0] = ~new[0]  # What follows the held-out part starts a document of its own.
                new, copies = _without_copies(kept_signed(new), reader.copies)
                left_out += copies
                rows, remainder = self._pack(reader.number, remainders.get(reader.number, b""), new)
                remainders = {**remainders, reader.number: remainder}
                yield rows, {"shard": number, "chunks": chunks, "tokens": tokens, "remainders": remainders}
            if left_out:
                log.warning("%s: skipped %s.", reader.shard.name, plural(left_out, "document| equal to a held-out one"))
        last = [np.int32(index).tobytes() + rest for index, rest in sorted(remainders.items()) if len(rest) > 4]
        yield last, {"shard": len(order), "chunks": 0, "tokens": 0, "remainders": {}}

    def _pack(self, source: int, remainder: bytes, new: np.ndarray) -> tuple[list[bytes], bytes]:
        """The whole rows, and the next remainder."""
        ids = np.concatenate([np.frombuffer(remainder, np.int32), new])
        begins = range(0, len(ids) - self.seq_len, self.seq_len)
        rows = [np.int32(source).tobytes() + ids[at : at + self.seq_len + 1].tobytes() for at in begins]
        return rows, ids[len(begins) * self.seq_len :].tobytes()


def _ahead(items: Iterator[T], pool: ThreadPoolExecutor) -> Iterator[T]:
    """The same items, each made in another thread while the one before it is in use."""
    coming = pool.submit(next, items, None)
    try:
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        wait([coming])


class Stream(PackedStream):
    """Sources without weights share one lane, which has passes. Weighted ones each cycle in a lane of their own."""

    origin: Origin
    identity: dict[str, Any]

    def __init__(
        self,
        readers: Mapping[Source, Sequence[ShardReader]],
        seq_len: int,
        buffer: int,
        seed: int | None,
        identity: Mapping[str, object],
        origin: Origin,
    ) -> None:
        self.sources, self.seq_len, self.origin = list(readers), seq_len, origin
        origin.carry_on = self._cursor_after
        self.collate, self._seed = collate_rows, seed
        self._shards = [len(each) for each in readers.values()]
        self.weights = weights_of(self.sources)
        self.endless = bool(self.weights)
        self.identity = {**identity, "weighted": self.endless, "shuffle_buffer": buffer}
        lanes = list(readers.values())
        if not self.endless:
            lanes = [[reader for lane in lanes for reader in lane]]
        pool = ThreadPoolExecutor(min(len(lanes), _THREADS), "stream")
        self.lanes = [Lane(lane, seq_len, buffer, self._seed_of(index), pool) for index, lane in enumerate(lanes)]
        self.turns: dict[str, Any] = {"offset": 0}
        self._epoch, self._step, self._loaded = 0, 1, False

    def _seed_of(self, lane: int) -> int | None:
        return None if self._seed is None else derive(self._seed, "lane", lane)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def set_step(self, step: int) -> None:
        self._step = step

    def state_dict(self) -> dict[str, Any]:
        return {"lanes": [lane.state_dict() for lane in self.lanes], "turns": self.turns, "shards": self._shards}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.turns, self._loaded = state["turns"], True
        for lane, own in zip(self.lanes, state["lanes"], strict=True):
            lane.load_state_dict(own)

    def _cursor_after(self, earlier: Earlier) -> Cursor:
        names = [SourceName.of(source) for source in self.sources]
        staying = staying_sources(names, self.identity["sources"], earlier)
        before = self._unread(earlier, staying) if staying else {}
        say_sources(names, staying, earlier)
        unread = [before.get(staying.get(number, -1), Unread.whole(n)) for number, n in enumerate(self._shards)]
        epoch = 0 if self.endless else earlier.cursor["epoch"]
        sources = list(enumerate(unread))
        groups = [[each] for each in sources] if self.endless else [sources]
        lanes = [joined(dict(group), epoch, self._seed_of(lane)) for lane, group in enumerate(groups)]
        return {"epoch": epoch, "offset": 0, "state": {"lanes": lanes, "turns": {"offset": 0}, "shards": self._shards}}

    def _unread(self, earlier: Earlier, staying: dict[int, int]) -> dict[int, Unread]:
        """What the sources that stay had left of their passes, by their earlier numbers."""
        state, is_joined = earlier.cursor["state"], not earlier.identity["weighted"]
        counts = dict(enumerate(state.get("shards", ()))) or {old: self._shards[new] for new, old in staying.items()}
        knows_all = len(counts) == len(earlier.identity["sources"])
        if knows_all and self.origin.shards:
            shards = [counts[old] for old in sorted(counts)]
            if changed := self.origin.shards.changed_in(staying, shards, earlier.decisions):
                raise UsageError(f"The run was reading other content in {some(changed)}. Put that back, or {RESTART}.")
        if not is_joined:
            lanes = state["lanes"]
            return {old: unread_by_source(lanes[old], {old: counts[old]}, self._seed_of(old))[old] for old in counts}
        if not knows_all:
            raise UsageError(f"The checkpoint does not record each shard's source. Keep them all, or {RESTART}.")
        if state["lanes"][0]["epoch"] < earlier.cursor["epoch"]:  # Its pass has ended.
            return {}
        return unread_by_source(state["lanes"][0], dict(sorted(counts.items())), self._seed_of(0))

    def packed_rows(self) -> Iterator[bytes]:
        loaded, self._loaded = self._loaded, False
        if not loaded or not (self.endless or self.lanes[0].epoch == self._epoch):
            self.turns = {"offset": 0}
            for lane in self.lanes:
                lane.begin(self._epoch)
        return iter(self._blended if self.endless else self.lanes[0].draw, None)

    def _blended(self) -> bytes:
        sources, _, self.turns = take_turns(self.turns, 1, self.weights, self._step)
        lane, source = self.lanes[sources[0]], self.sources[sources[0]]
        if (row := lane.draw()) is None:
            lane.begin(lane.epoch + 1)
            if (row := lane.draw()) is None:
                raise UsageError(f"{source.flag}: {source.label} is empty: it holds no text. Check the file.")
        return row

    def unpack(self, packed: bytes) -> Row:
        values = np.frombuffer(packed, np.int32)
        row = make_row(*Chunk.from_signed(values[1:]))
        return {**row, "source": int(values[0])} if len(self.sources) > 1 else row

    def describe_run(self, plan: Plan, last_step: int | None) -> str:
        first_step = self.origin.began_after + 1
        rows = planned_rows(self.weights, plan, first_step, last_step or first_step) if self.weights else None
        texts = {}
        for source in self.sources:
            unread = f" ({unread_note(source.unread)})" if source.unread else ""
            texts[source.name] = f"{source.label}, streamed{unread}"
        return describe_sources(texts, rows)
