"""Named sources as one data set: simply joined, or blended by weight."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, Protocol

import numpy as np

from toolkit.data.branching import SourceName, say_sources, staying_sources
from toolkit.data.config import weight_at
from toolkit.data.origin import Origin
from toolkit.data.readers.sources import Source
from toolkit.data.rows import Row
from toolkit.loader.costs import SIZE
from toolkit.loader.data import DataInfo, Earlier
from toolkit.loader.order import Cursor, Epochs
from toolkit.loader.permutation import permute
from toolkit.loader.plan import Plan
from toolkit.loader.seen import Seen, moved, next_unseen, start_of_pass
from toolkit.seeds import derive

Weights = Sequence[Mapping[int, float]]
"""For each source, its weight from each step on."""


def weights_of(sources: Iterable[Source]) -> Weights:
    """Empty where the sources are simply joined."""
    return [source.config.weights for source in sources if source.config.weights]


def deal(positions: np.ndarray, weights: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """For each position, whose turn it is and how many turns that source has had before.

    The sources are halved again and again, and each half takes its turns as evenly as whole numbers allow. So every
    stretch of positions has each source's share to within a row per halving.
    """
    if len(weights) == 1 or not len(positions):
        return np.zeros_like(positions), positions
    middle = len(weights) // 2
    before, after = _left(positions, weights), _left(positions + 1, weights)
    left = after > before
    sources, turns = np.empty_like(positions), np.empty_like(positions)
    sources[left], turns[left] = deal(before[left], weights[:middle])
    sources[~left], turns[~left] = deal((positions - before)[~left], weights[middle:])
    return np.where(left, sources, sources + middle), turns


def dealt(position: int, weights: Sequence[float]) -> list[int]:
    """Each source's turns before a position."""
    if len(weights) == 1 or not position:
        return [position] * len(weights)
    left, middle = int(_left(np.array(position), weights)), len(weights) // 2
    return dealt(left, weights[:middle]) + dealt(position - left, weights[middle:])


def _left(positions: np.ndarray, weights: Sequence[float]) -> np.ndarray:
    return np.floor(positions * (sum(weights[: len(weights) // 2]) / sum(weights)) + 0.5).astype(np.int64)


def take_turns(cursor: Cursor, count: int, weights: Weights, step: int) -> tuple[np.ndarray, np.ndarray, Cursor]:
    """`deal` for the next rows. The cursor holds where the weights last changed, and the turns had by then."""
    blend, offset = [weight_at(each, step) for each in weights], cursor["offset"]
    since, before = cursor.get("since", 0), cursor.get("before", [0] * len(blend))
    if cursor.get("blend", blend) != blend:
        before = [a + b for a, b in zip(before, dealt(offset - since, cursor["blend"]), strict=True)]
        since = offset
    sources, turns = deal(np.arange(count) + offset - since, blend)
    after = {"epoch": 0, "offset": offset + count, "blend": blend, "since": since, "before": before}
    return sources, turns + np.array(before)[sources], after


class Part(Protocol):
    """One source's training rows."""

    longest: int
    has_sizes: bool

    @property
    def seq_len(self) -> int | None: ...

    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Row: ...

    def longest_rows(self) -> list[int]: ...

    def sizes(self, indices: Sequence[int]) -> np.ndarray: ...

    def summary(self) -> str: ...


class Mixture(DataInfo):
    """Indexed sources end to end. With weights, each source cycles and reshuffles by itself, without end."""

    origin: Origin
    identity: dict[str, Any]

    def __init__(self, parts: Mapping[Source, Part], identity: Mapping[str, object], origin: Origin) -> None:
        self.parts, self.origin = list(parts.values()), origin
        origin.carry_on = self._cursor_after
        self._sources = [SourceName.of(source) for source in parts]
        self.weights = weights_of(parts)
        self.endless = bool(self.weights)
        self.identity = {**identity, "weighted": self.endless}
        self.offsets = np.cumsum([0, *map(len, self.parts)])
        self.longest = max(part.longest for part in self.parts)
        self.seq_len, self.has_sizes = self.parts[0].seq_len, self.parts[0].has_sizes

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        source = int(np.searchsorted(self.offsets, index, side="right")) - 1
        row = self.parts[source][index - int(self.offsets[source])]
        return {**row, "source": source} if len(self.parts) > 1 else row

    def __getitems__(self, indices: Sequence[int]) -> list[Row]:
        return [self[index] for index in indices]

    def longest_rows(self) -> list[int]:
        """Each source's, where its rows differ."""
        pairs = zip(self.offsets.tolist(), self.parts, strict=False)
        return [offset + index for offset, part in pairs for index in part.longest_rows()]

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        wanted, sizes = np.array(indices), np.empty(len(indices), SIZE)
        sources = np.searchsorted(self.offsets, wanted, side="right") - 1
        for source in set(sources.tolist()):
            sizes[sources == source] = self.parts[source].sizes(wanted[sources == source] - self.offsets[source])
        return sizes

    def row_order(self, seed: int, shuffle: bool) -> "Blend | None":
        return Blend(self.offsets, self.weights, seed, shuffle) if self.weights else None

    def _cursor_after(self, earlier: Earlier) -> Cursor:
        staying = staying_sources(self._sources, self.identity["sources"], earlier)
        say_sources(self._sources, staying, earlier)
        seed, shuffle = earlier.identity["seed"], earlier.identity["shuffle"]
        seen: list[Seen] = []
        if staying:
            offsets = np.cumsum([0, *_lengths(earlier.identity)])
            was_blended = earlier.identity["weighted"]
            order = Blend(offsets, [], seed, shuffle) if was_blended else Epochs(int(offsets[-1]), seed, shuffle)
            before = order.seen_at(earlier.cursor)
            for number, old in staying.items():
                seen += moved(before, _rows_of(offsets, old), int(self.offsets[number]))
        own_seed = derive(seed, "branch", earlier.step)
        if self.weights:
            return {"epoch": 0, "offset": 0, "seen": seen, "seed": own_seed, "passed": [0] * len(self.parts)}
        return Epochs(len(self), seed, shuffle).cursor_without(seen, earlier.cursor["epoch"], own_seed)

    def describe_run(self, plan: Plan, last_step: int | None) -> str:
        lengths, began = np.diff(self.offsets), self.origin.began_after
        total = plan.rows_until(last_step or began) - plan.rows_until(began)
        if self.weights:
            rows = planned_rows(self.weights, plan, began + 1, last_step or 0)
        else:
            epochs = total / len(self)
            if plan.epochs and not plan.steps_per_epoch:
                epochs = min(epochs, plan.epochs)
            rows = lengths * epochs
        texts = {}
        for source, part, taken in zip(self._sources, self.parts, rows, strict=True):
            length = "1 epoch" if taken == len(part) else f"{taken / len(part):.3g} epochs"
            since = f" from step {began + 1:,}" if began else ""
            texts[source.name] = f"{source.label}: {part.summary()}, {length}{since}"
        return describe_sources(texts, rows)


def _lengths(identity: Mapping[str, Any]) -> list[int]:
    """The rows of each source of a stored mixture. A size counts examples, or the tokens that were cut into rows."""
    sizes, seq_len = [source["size"] for source in identity["sources"]], identity.get("seq_len")
    return [math.ceil((size - 1) / seq_len) for size in sizes] if seq_len else sizes


def _rows_of(offsets: np.ndarray, source: int) -> range:
    return range(int(offsets[source]), int(offsets[source + 1]))


def describe_sources(texts: Mapping[str, str], rows: np.ndarray | None) -> str:
    """A line for each. Where there are several, it has the source's name, and its share if the `rows` are known."""
    if len(texts) == 1:
        return next(iter(texts.values()))
    shares = [""] * len(texts) if rows is None else [f"{share:.1%} of the rows, from " for share in rows / rows.sum()]
    return "\n".join(f"{name}: {share}{text}" for (name, text), share in zip(texts.items(), shares, strict=True))


def planned_rows(weights: Weights, plan: Plan, first_step: int, last_step: int) -> np.ndarray:
    """How many rows each source gives in those steps."""
    between = {step for each in weights for step in each if first_step < step <= last_step}
    changes = sorted({first_step, last_step + 1} | between)
    rows = np.zeros(len(weights))
    for first, stop in pairwise(changes):
        blend = [weight_at(each, first) for each in weights]
        rows += dealt(plan.rows_until(stop - 1) - plan.rows_until(first - 1), blend)
    return rows


class Blend:
    """Where each source's first cycle began with rows seen already, the cursor's `passed` counts those it has met."""

    def __init__(self, offsets: np.ndarray, weights: Weights, seed: int, shuffle: bool) -> None:
        self.offsets, self.weights, self.seed, self.shuffle = offsets, weights, seed, shuffle

    def take(self, cursor: Cursor, count: int, step: int) -> tuple[np.ndarray, Cursor]:
        sources, turns, after = take_turns(cursor, count, self.weights, step)
        after = cursor | after
        if "seen" in cursor:
            after["passed"] = list(cursor["passed"])
            for source in set(sources.tolist()):
                own = turns[sources == source]
                positions = self._without_seen(cursor, source, own + cursor["passed"][source])
                turns[sources == source], after["passed"][source] = positions, int(positions[-1] - own[-1])
        lengths = np.diff(self.offsets)
        cycles, rows = np.divmod(turns, lengths[sources])
        for source, cycle in set(zip(sources.tolist(), cycles.tolist(), strict=True)):
            here = (sources == source) & (cycles == cycle)
            rows[here] = permute(rows[here], int(lengths[source]), self._seed_of(cursor, source, cycle))
        return self.offsets[sources] + rows, after

    def _seed_of(self, cursor: Cursor, source: int, cycle: int) -> int | None:
        return derive(cursor.get("seed", self.seed), "blend", source, cycle) if self.shuffle else None

    def _without_seen(self, cursor: Cursor, source: int, positions: np.ndarray) -> np.ndarray:
        """As many positions, from the same first one on."""
        rows, first = _rows_of(self.offsets, source), int(positions[0])
        found = next_unseen(rows, self._seed_of(cursor, source, 0), first, len(positions), cursor["seen"])
        return np.concatenate([found, max(first, len(rows)) + np.arange(len(positions) - len(found))])

    def seen_at(self, cursor: Cursor) -> list[Seen]:
        """The rows that each source has had in its present cycle."""
        positions = np.zeros(len(self.offsets) - 1, np.int64) + cursor.get("passed", 0)
        if "blend" in cursor:
            positions += np.add(cursor["before"], dealt(cursor["offset"] - cursor["since"], cursor["blend"]))
        seen = []
        for source, position in enumerate(positions.tolist()):
            rows = _rows_of(self.offsets, source)
            cycle, count = divmod(position, len(rows))
            seen.append(start_of_pass(rows.start, len(rows), self._seed_of(cursor, source, cycle), count))
            if not cycle:
                seen += moved(cursor.get("seen", ()), rows, rows.start)
        return seen
