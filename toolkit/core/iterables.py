"""Cut an iterable of rows into steps, with a cursor that can bring it back to any of them."""

import copy
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

from toolkit.console import log
from toolkit.core import seeds
from toolkit.core.order import Cursor
from toolkit.errors import UsageError


def is_stateful(data: Any) -> bool:
    return hasattr(data, "state_dict") and hasattr(data, "load_state_dict")


def read_steps(
    data: Any, sizes: Callable[[int], int], first: int, cursor: Cursor, seed: int, limit: int | None
) -> Iterator[tuple[list[Any], Cursor]]:
    """Each step's rows and the cursor after them. It looks one row ahead, to know a pass's last step."""
    step, offset, state = first, cursor["offset"], cursor.get("state")
    for epoch in count(cursor["epoch"]):
        _tell(data, "set_epoch", epoch)
        if state is not None:
            data.load_state_dict(copy.deepcopy(state))
        _tell(data, "set_step", step)
        reader = _Pass(data, seeds.derive(seed, "pass", epoch), limit)
        if offset and state is None:
            log.warning("The data has no state_dict(), so its first %s rows are read again to resume.", f"{offset:,}")
            if sum(len(reader.take(min(1024, offset - done))) for done in range(0, offset, 1024)) < offset:
                raise UsageError(f"The data ended before row {offset:,}, where the run was. Give the same data.")
        ahead = reader.take(1)
        if not ahead and state is not None and not offset:  # The state was that of the last pass's end.
            ahead = (reader := _Pass(data, seeds.derive(seed, "pass", epoch), limit)).take(1)
        if not ahead:
            raise UsageError(f"The data gave no rows in pass {epoch + 1}. Each iter() of it must start it again.")
        while ahead:
            rows = ahead + reader.take(sizes(step) - 1)
            step, offset, state = step + 1, offset + len(rows), snapshot(data)
            _tell(data, "set_step", step)
            if ahead := reader.take(1):
                yield rows, {"epoch": epoch, "offset": offset, "state": state}
            else:
                yield rows, {"epoch": epoch + 1, "offset": 0, "state": snapshot(data), "dry": reader.once}
        offset, state = 0, None


def snapshot(data: Any) -> Any:
    return copy.deepcopy(data.state_dict()) if is_stateful(data) else None


def _tell(data: Any, method: str, value: int) -> None:
    if hasattr(data, method):
        getattr(data, method)(value)


class _Pass:
    """One pass, with global generators of its own: what it draws is the same when it is read again."""

    def __init__(self, data: Any, seed: int, limit: int | None) -> None:
        with seeds.seeded(seed):
            rows = iter(data)
            self.randomness = seeds.capture()
        self.once, self.rows = rows is data, islice(rows, limit)

    def take(self, number: int) -> list[Any]:
        outside = seeds.capture()
        seeds.restore(self.randomness)
        try:
            return list(islice(self.rows, number))
        finally:
            self.randomness = seeds.capture()
            seeds.restore(outside)
