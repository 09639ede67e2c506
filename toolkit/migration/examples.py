"""The examples that format 1 held out or misread."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from toolkit.data.examples.store import Stored

ANY_SOURCE = "*"
BY_PLACE = {"places": {ANY_SOURCE: None}}  # The holdouts that divide every source as format 1 did.


def held_size(total: int, fraction: float | None, of_tokens: bool) -> int:
    least, most = (2, 1_000_000) if of_tokens else (1, 2000)
    return max(least, round(total * fraction) if fraction else min(round(total * 0.05), most))


def misread(event: str) -> bool:
    """Whether format 1 may have given other tokens to a row with this notice or feature."""
    notices = ("stays text", "a target that is cut", "have an empty answer")
    return event.startswith("uses ") or any(notice in event for notice in notices)


def _was_kept(reason: str) -> bool:
    """Whether format 1 trained on the records that are left out for this reason."""
    return any(words in reason for words in ("marked as", "weight of 0", "a placeholder for a label"))


def former_orders(stored: "Stored") -> list[np.ndarray | None]:
    """The ways in which format 1 may have numbered a source's records, the likeliest first, if it misread any.

    Each gives today's row for each of its rows, and -1 for a record that is left out now. None is today's own order.
    """
    rows, kept = np.arange(len(stored)), stored.rows_with(_was_kept)
    unsure = stored.rows_with(lambda reason: _was_kept(reason) or reason in ("broken record", "example| with no label"))
    unanswered = stored.rows_with(lambda event: event.startswith("uses only "))
    if not len(unsure) and not len(stored.rows_with(misread)):
        return []
    orders = [np.insert(rows, gaps, -1) for gaps in (kept, unsure)]
    orders = [order[~np.isin(order, unanswered)] for order in orders]
    return [None if np.array_equal(order, rows) else order for order in orders]
