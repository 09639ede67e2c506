"""The examples that format 1 held out or misread."""

from enum import Flag, auto
from typing import Protocol

import numpy as np

ANY_SOURCE = "*"
BY_PLACE = {"places": {ANY_SOURCE: None}}  # The holdouts that divide every source as format 1 did.


def held_size(total: int, fraction: float | None, of_tokens: bool) -> int:
    least, most = (2, 1_000_000) if of_tokens else (1, 2000)
    return max(least, round(total * fraction) if fraction else min(round(total * 0.05), most))


class Trait(Flag):
    """What a record has that format 1 read otherwise. The token cache keeps these for each record."""

    NONE = 0
    # Parts of a record that it passed over, or gave to the template in another way.
    HISTORY = auto()
    FURTHER_SYSTEM_PROMPT = auto()
    CONTEXT_COLUMN = auto()
    TOOLS = auto()
    TEMPLATE_ARGUMENTS = auto()
    MESSAGE_WEIGHT = auto()
    CALLS_OR_REASONING = auto()
    RESULTS_INSIDE_ANSWER = auto()
    ANSWER_IN_OLDER_FIELD = auto()
    OBJECT_AS_CONTENT = auto()
    MESSAGES_AS_JSON_TEXT = auto()
    CLASS_NAME = auto()
    # What it gave other tokens.
    REWRITTEN_TURNS = auto()
    EMPTY_ANSWER = auto()
    CUT_TARGET = auto()
    SPELT_SPECIAL_TOKEN = auto()
    # It left the record out as empty, since all its text is in such parts.
    NO_PLAIN_TEXT = auto()
    # Why the record is left out now. It trained on those of the first two kinds, and maybe on the others.
    MARKED_UNWANTED = auto()
    PLACEHOLDER_LABEL = auto()
    NO_LABEL = auto()
    BROKEN = auto()


_WAS_KEPT = Trait.MARKED_UNWANTED | Trait.PLACEHOLDER_LABEL
_MAY_HAVE_BEEN_KEPT = _WAS_KEPT | Trait.NO_LABEL | Trait.BROKEN
MISREAD = ~_MAY_HAVE_BEEN_KEPT
"""Those of a row to which format 1 may have given other tokens."""


class _Examples(Protocol):
    def __len__(self) -> int: ...

    def rows_with(self, traits: Trait) -> np.ndarray: ...


def former_orders(stored: _Examples) -> list[np.ndarray | None]:
    """The ways in which format 1 may have numbered a source's records, the likeliest first, if it misread any.

    Each gives today's row for each of its rows, and -1 for a record that is left out now. None is today's own order.
    """
    if not len(stored.rows_with(MISREAD | _MAY_HAVE_BEEN_KEPT)):
        return []
    rows, was_left_out = np.arange(len(stored)), stored.rows_with(Trait.NO_PLAIN_TEXT)
    orders: list[np.ndarray | None] = []
    for kept in (_WAS_KEPT, _MAY_HAVE_BEEN_KEPT):
        order = np.insert(rows, stored.rows_with(kept), -1)
        order = order[~np.isin(order, was_left_out)]
        orders.append(None if np.array_equal(order, rows) else order)
    return orders
