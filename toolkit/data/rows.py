"""The row of a causal language model. No target crosses a document's border."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.data.ids import ID, NO_TARGET, Chunk
from toolkit.errors import UsageError

IGNORE = -100
TOKEN_FIELDS = ("input_ids", "targets", "position_ids")
TEACHER_FIELDS = ("teacher_ids", "teacher_log_probs", "teacher_losses")
"""A cached teacher's answers. They have an entry for each target, and a batch joins them end to end."""
UNLABELLED = -1
"""The class of a row that only a teacher can judge."""
SAMPLED = "sampled"
"""The field that tells whether a model wrote a row's answer, which is then no label."""

Row = dict[str, Any]
"""`input_ids`, the `targets` that follow each (IGNORE for none), and `position_ids`, which are 0 where a document
starts. A row of a mixture also has its `source`."""


def make_row(tokens: np.ndarray, starts: np.ndarray) -> Row:
    """The row for n + 1 tokens, of which those at `starts` begin a document."""
    tokens, starts = Chunk(tokens, starts).kept()
    if len(tokens) < 2:  # All were left out, and a row cannot be empty.
        tokens, starts = np.zeros(2, np.int64), np.array([1])
    tokens, starts = tokens.astype(np.int64), starts[starts > 0]
    targets, origins = np.where(tokens[1:] & NO_TARGET, IGNORE, tokens[1:]), np.zeros(len(tokens), np.int64)
    targets[starts - 1], origins[starts] = IGNORE, starts
    positions = np.arange(len(tokens)) - np.maximum.accumulate(origins)
    return {"input_ids": tokens[:-1] & ID, "targets": targets, "position_ids": positions[:-1]}


def answer_row(prompt: Sequence[int], answer: Sequence[int], /, **fields: Any) -> Row:
    """A row for `collate_rows` whose targets are the ids of `answer`. `fields`, such as an advantage, go with it."""
    if not len(prompt):
        raise UsageError("A prompt needs at least one token, from which the answer's first is predicted.")
    tokens = np.array([*map(int, prompt), *map(int, answer)], np.int64)
    targets = np.append(tokens[1:], IGNORE)
    targets[: len(prompt) - 1] = IGNORE
    length = max(1, len(tokens) - 1)  # The last token predicts nothing, but a row cannot be empty.
    if taken := fields.keys() & {*TOKEN_FIELDS, "length"}:
        raise UsageError(f'A row has its own "{min(taken)}". Give your field another name.')
    return {"input_ids": tokens[:length], "targets": targets[:length], "position_ids": np.arange(length), **fields}


def is_prompt_alone(row: object) -> bool:
    """Whether it is a row that has no answer yet: the ids of a `prompt`."""
    return isinstance(row, Mapping) and row.keys() - {"source"} == {"prompt"}


def collate_rows(rows: Sequence[Row]) -> dict[str, Any]:
    """Rows padded to the longest, with each one's `length`.

    Any other field gets an entry for each row. One with a value for each input token is padded with zeros.
    """
    _check_fields(rows)
    lengths = [len(row["input_ids"]) for row in rows]
    shape = (len(rows), max(lengths))
    arrays = {
        "input_ids": np.zeros(shape, np.int64),
        "targets": np.full(shape, IGNORE),
        "position_ids": np.empty(shape, np.int64),
    }
    for index, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        arrays["position_ids"][index, length:] = np.arange(shape[1] - length)  # Padding is a document of its own.
        for key, values in arrays.items():
            values[index, :length] = row[key]
    arrays["length"] = np.array(lengths)
    batch = {key: torch.from_numpy(values) for key, values in arrays.items()}
    others = [key for key in rows[0] if key not in batch]
    return batch | {key: _collate_field(key, [row[key] for row in rows], lengths) for key in others}


def _check_fields(rows: Sequence[Row]) -> None:
    for row in rows:
        if not isinstance(row, Mapping) or not row.keys() >= set(TOKEN_FIELDS):
            found = ", ".join(row) if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise UsageError(
                f"collate_rows needs rows with input_ids, targets and position_ids, and found {found}. Make each "
                "with toolkit.data.answer_row(prompt, answer)."
            )
        if row.keys() != rows[0].keys():
            raise UsageError(f'Only some rows have "{min(row.keys() ^ rows[0].keys())}". Give it to all, or to none.')


def _collate_field(name: str, values: list[Any], lengths: list[int]) -> Tensor | list[Any]:
    if name in TEACHER_FIELDS:
        return torch.from_numpy(np.concatenate(values))
    try:
        tensors = [torch.as_tensor(value) for value in values]
    except (RuntimeError, TypeError, ValueError):  # No numbers, such as a text to compare an answer with.
        return values
    if len({tensor.shape for tensor in tensors}) == 1:
        return torch.stack(tensors)
    if all(tensor.shape == (length,) for tensor, length in zip(tensors, lengths, strict=True)):
        dtype = reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        return pad_sequence([tensor.to(dtype) for tensor in tensors], batch_first=True)
    raise UsageError(
        f'"{name}" has another shape in each row, so the rows cannot form a batch. Give it one shape, or one value '
        "for each of a row's input_ids."
    )
