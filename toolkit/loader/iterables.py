"""Cut an iterable of rows into steps, with a cursor that can bring it back to any of them."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count, islice
from typing import Any

from toolkit import seeds
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.loader.digests import rows_digest
from toolkit.loader.order import Cursor


def is_stateful(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


@dataclass
class Reader:
    """With `checks_order`, a cursor has digests of the pass so far and of the next row, which a resume compares."""

    data: Any
    first_state: Any
    seed: int
    limit: int | None
    checks_order: bool
    packed: bool = False
    """Whether to take the packed rows of a `PackedStream`."""

    def steps(self, sizes: Callable[[int], int], step: int, cursor: Cursor) -> Iterator[tuple[list[Any], Cursor]]:
        """Each step's rows and the cursor after them. It looks one row ahead, to know a pass's last step."""
        data = self.data
        for epoch in count(cursor["epoch"]):
            reader, ahead, seen = self._open(epoch, step, cursor)
            offset = cursor["offset"]
            while ahead:
                rows = ahead + reader.take(sizes(step) - 1)
                step, offset, state = step + 1, offset + len(rows), snapshot(data)
                _tell(data, "set_step", step)
                if not (ahead := reader.take(1)):
                    yield rows, {"epoch": epoch + 1, "offset": 0, "state": snapshot(data), "dry": reader.once}
                elif self.checks_order:
                    seen = None if seen is None else rows_digest(rows, seen)
                    yield (
                        rows,
                        {"epoch": epoch, "offset": offset, "state": state, "seen": seen, "next": rows_digest(ahead)},
                    )
                else:
                    yield rows, {"epoch": epoch, "offset": offset, "state": state}
            cursor = {"offset": 0}

    def _open(self, epoch: int, step: int, cursor: Cursor) -> tuple["_Pass", list[Any], str | None]:
        """A pass at the cursor, its next row, and the digest of the rows before that if it is known."""
        offset, state = cursor["offset"], cursor.get("state")

        def start(state: Any) -> _Pass:
            _tell(self.data, "set_epoch", epoch)
            rewind(self.data, state)
            _tell(self.data, "set_step", step)
            if self.packed:
                return _Pass(self.data.packed_rows(), self.limit)
            return _SeededPass(self.data, seeds.derive(self.seed, "pass", epoch), self.limit)

        reader = start(state)
        if not offset:
            if not (ahead := reader.take(1)) and state is not None:  # The state was that of the last pass's end.
                ahead = (reader := start(None)).take(1)
            if not ahead:
                raise UsageError(f"The data gave no rows in epoch {epoch + 1}. Each iter() of it must start it again.")
            return reader, ahead, ""
        if state is not None:
            ahead = reader.take(1)
            if ahead and cursor.get("next") in (None, rows_digest(ahead)):
                return reader, ahead, cursor.get("seen")
            reader = start(self.first_state)

        why = "has no state_dict()" if state is None else "does not go on from its state_dict()"
        log.warning("The data %s, so its first %s rows are read again to resume.", why, f"{offset:,}")
        seen = ""
        for done in range(0, offset, 1024):
            seen = rows_digest(reader.take(min(1024, offset - done)), seen)
        if not (ahead := reader.take(1)) or cursor.get("seen") not in (None, seen):
            raise UsageError(
                f"The data does not begin with the {offset:,} rows that the run has trained on, in their order. Give "
                "the same data, shuffled with a seed; or start the data anew with --checkpoint.restart_data."
            )
        return reader, ahead, seen


def rewind(data: Any, state: Any) -> None:
    if state is not None:
        data.load_state_dict(copy.deepcopy(state))


def snapshot(data: Any) -> Any:
    return copy.deepcopy(data.state_dict()) if is_stateful(data) else None


def _tell(data: Any, method: str, value: int) -> None:
    if hasattr(data, method):
        getattr(data, method)(value)


class _Pass:
    once = False
    """Whether the data cannot be read again."""

    def __init__(self, rows: Iterator[Any], limit: int | None) -> None:
        self.rows = islice(rows, limit)

    def take(self, number: int) -> list[Any]:
        return list(islice(self.rows, number))


class _SeededPass(_Pass):
    """One pass, with global generators of its own: what it draws is the same when it is read again."""

    def __init__(self, data: Any, seed: int, limit: int | None) -> None:
        with seeds.seeded(seed):
            rows = iter(data)
            self.randomness = seeds.capture()
        super().__init__(rows, limit)
        self.once = rows is data

    def take(self, number: int) -> list[Any]:
        outside = seeds.capture()
        seeds.restore(self.randomness)
        try:
            return super().take(number)
        finally:
            self.randomness = seeds.capture()
            seeds.restore(outside)
