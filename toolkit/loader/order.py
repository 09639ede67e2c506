"""Which row stands at which position: a function of the seed, with no table in memory."""

from typing import Any, Protocol

import numpy as np

from toolkit.loader.permutation import permute
from toolkit.loader.seen import Seen, count_seen, next_unseen, start_of_pass
from toolkit.seeds import derive

Cursor = dict[str, Any]
"""A place in the data. `epoch` counts finished passes, and `offset` the rows taken in this one.

In a pass that began with some rows seen already, `seen` has those, and `seed` the order of the others.
"""


class Order(Protocol):
    """Data may bring its own, as `row_order(seed, shuffle)`."""

    def take(self, cursor: Cursor, count: int, step: int) -> tuple[np.ndarray, Cursor]:
        """The indices of up to `count` rows for `step`, and the cursor after them."""
        ...


class Epochs:
    """Every row once per pass, with a short batch at its end."""

    def __init__(self, length: int, seed: int, shuffle: bool) -> None:
        self.length, self.seed, self.shuffle = length, seed, shuffle

    def take(self, cursor: Cursor, count: int, step: int) -> tuple[np.ndarray, Cursor]:
        seed, stop = self._seed_at(cursor), min(cursor["offset"] + count, self.length)
        after = cursor | {"offset": stop}
        if "seen" in cursor:
            wanted = stop - cursor["offset"]
            positions = next_unseen(range(self.length), seed, cursor["position"], wanted, cursor["seen"])
            after["position"] = int(positions[-1]) + 1
        else:
            positions = np.arange(cursor["offset"], stop)
        if stop == self.length:
            after = {"epoch": cursor["epoch"] + 1, "offset": 0}
        return permute(positions, self.length, seed), after

    def _seed_at(self, cursor: Cursor) -> int | None:
        return cursor.get("seed", derive(self.seed, "order", cursor["epoch"])) if self.shuffle else None

    def seen_at(self, cursor: Cursor) -> list[Seen]:
        """The rows that this pass has had."""
        own = start_of_pass(0, self.length, self._seed_at(cursor), cursor["position" if "seen" in cursor else "offset"])
        return [*cursor.get("seen", ()), own]

    def cursor_without(self, seen: list[Seen], epoch: int, seed: int) -> Cursor:
        """Where a pass has had these rows. The others follow in the order of `seed`."""
        offset = count_seen(range(self.length), seen)
        if offset == self.length:
            return {"epoch": epoch + 1, "offset": 0}
        return {"epoch": epoch, "offset": offset, "position": 0, "seen": seen, "seed": seed}
