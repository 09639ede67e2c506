"""Rows that are tokens already."""

from collections import Counter
from typing import Any

import numpy as np

from toolkit.data.examples.chat.messages import parsed
from toolkit.data.examples.forms import Broken, Dropped, Example, unread
from toolkit.data.rows import IGNORE

_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
TOKEN_COLUMNS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_MASKS)


def read_tokens(values: dict[str, Any], vocabulary: int, notices: Counter[str]) -> Example:
    """As in transformers, a label stands at the place of its own token. Without labels or a mask, all are targets."""
    given = {name: value for name, value in values.items() if value is not None and not _is_blank(value)}
    unread(notices, *given.keys() - {"input_ids", *TOKEN_COLUMNS})
    columns = {name: _numbers(name, given[name]) for name in ("input_ids", *TOKEN_COLUMNS) if name in given}
    lengths, ids = columns.pop("seq_lengths", ()), columns.get("input_ids", np.empty(0, np.int64))
    for name, column in columns.items():
        if len(column) != len(ids):
            raise Broken(f"it has {len(ids):,} input_ids and {len(column):,} {name}, where each id needs one.")
        if name in (*_MASKS, "attention_mask") and not np.isin(column, (0, 1)).all():
            raise Broken(f"its {name} has values other than 0 and 1.")
    real = columns.get("attention_mask", np.ones(len(ids))) == 1
    ids, columns = ids[real], {name: column[real] for name, column in columns.items()}
    if len(lengths) > 1 or (np.diff(columns.get("position_ids", ())) != 1).any():
        raise Broken("it holds several examples, packed. Give each a row of its own.")
    if len(outside := ids[(ids < 0) | (ids >= vocabulary)]):
        raise Broken(f"it has the id {outside[0]}, and the tokenizer {vocabulary:,} tokens. Is it the right one?")

    labels = columns.get("labels", ids)
    marks = labels != IGNORE
    if (labels != ids)[marks].any():
        raise Broken(f"a label is neither {IGNORE} nor the input id at its own place. Labels must not be shifted.")
    for name in columns.keys() & set(_MASKS):
        marks &= columns[name] == 1
    marks[:1] = False
    if not marks.any():
        raise Dropped("example| with no answer")
    return Example(ids, marks)


def _is_blank(value: Any) -> bool:
    return isinstance(value, str) and not value.strip()


def _numbers(name: str, value: Any) -> np.ndarray:
    items = value.tolist() if isinstance(value, np.ndarray) else parsed(value)
    if not isinstance(items, list) or not all(isinstance(item, int) and abs(item) < 2**63 for item in items):
        raise Broken(f'"{name}" is not a list of whole numbers.')
    return np.array(items, np.int64)
