"""Take the state of a stream's lanes apart by source, and put it together for another mixture."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from toolkit.loader.permutation import permute
from toolkit.seeds import derive

_NUMBER = 4  # The bytes at the start of a row that hold its source's number.


class Unread(NamedTuple):
    """What one source has left of its pass."""

    shards: int
    """How many it has in all."""
    rest: np.ndarray
    """For each that is left: its number, and the chunks and tokens that were read of it."""
    rows: list[bytes]
    """Those that were read and not drawn, in order and without the source's number."""
    remainder: bytes

    @classmethod
    def whole(cls, shards: int) -> "Unread":
        return cls(shards, _from_their_starts(np.arange(shards)), [], b"")


def _from_their_starts(shards: np.ndarray) -> np.ndarray:
    return np.column_stack([shards, np.zeros((len(shards), 2), np.int64)])


def _shuffled(count: int, seed: int | None, epoch: int) -> np.ndarray:
    return permute(np.arange(count), count, None if seed is None else derive(seed, "shards", epoch))


def pass_of(lane: Mapping[str, Any], shards: int, seed: int | None) -> np.ndarray:
    """The shards of a lane's present pass in their order, as `Unread.rest` has them."""
    if lane.get("rest") is not None:
        return np.frombuffer(lane["rest"], "<i8").reshape(-1, 3)
    return _from_their_starts(_shuffled(shards, seed, lane["epoch"]))


def unread_by_source(lane: Mapping[str, Any], shards: Mapping[int, int], seed: int | None) -> dict[int, Unread]:
    """`shards` has the count of each source in the lane, by its number."""
    place = lane["place"]
    rest = pass_of(lane, sum(shards.values()), seed)[place["shard"] :].copy()
    rest[:1, 1:] = place["chunks"], place["tokens"]
    rows, found, first = [*lane["buffer"], *reversed(lane["waiting"])], {}, 0
    for source, count in shards.items():
        own = rest[(rest[:, 0] >= first) & (rest[:, 0] < first + count)] - [first, 0, 0]
        own_rows = [row[_NUMBER:] for row in rows if row[:_NUMBER] == np.int32(source).tobytes()]
        found[source] = Unread(count, own, own_rows, place["remainders"].get(source, b""))
        first += count
    return found


def joined(sources: Mapping[int, Unread], epoch: int, seed: int | None) -> dict[str, Any]:
    """The state of a lane that gives all that these have left."""
    firsts = np.cumsum([0, *(each.shards for each in sources.values())])
    rest = np.concatenate([each.rest + [first, 0, 0] for each, first in zip(sources.values(), firsts, strict=False)])
    rest = rest[_shuffled(len(rest), seed, epoch)] if len(rest) else rest
    chunks, tokens = rest[0, 1:].tolist() if len(rest) else (0, 0)
    remainders = {source: each.remainder for source, each in sources.items()}
    rows = [np.int32(source).tobytes() + row for source, each in sources.items() for row in each.rows]
    return {
        "epoch": epoch,
        "place": {"shard": 0, "chunks": chunks, "tokens": tokens, "remainders": remainders},
        "rest": rest.astype("<i8").tobytes(),
        "waiting": rows[::-1],
        "buffer": [],
        "drawn": 0,
    }
