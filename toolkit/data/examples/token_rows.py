"""Inputs and targets that are already token ids."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from toolkit.data.examples.fitting import refuse_endless
from toolkit.data.examples.forms import Broken, Limit
from toolkit.data.examples.store import Stored
from toolkit.data.rows import IGNORE
from toolkit.loaded_info import tokenizer_info

BESIDE_IDS = ("attention_mask", "token_type_ids")


def whole_numbers(values: Mapping[str, Any], column: str) -> np.ndarray:
    value, numbers = values[column], np.empty(())
    with suppress(ValueError, RecursionError):  # A table holds a list as JSON text.
        numbers = np.asarray(json.loads(value) if isinstance(value, str) else value)
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in ("iub" if column in BESIDE_IDS else "iu")):
        raise Broken(f'"{column}" is not a flat list of whole numbers.')
    return numbers.astype(np.int64)


class TokenRows:
    """Ids stay as they are, less their padding."""

    def __init__(self, tokenizer: Any, end: int | None = None) -> None:
        self._size = max(tokenizer.get_vocab().values()) + 1
        self._pad, self._end = tokenizer.pad_token_id, tokenizer.eos_token_id if end is None else end
        self._cuts_left = tokenizer.truncation_side == "left"
        self._framing = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {self._end}

    def inputs(self, values: Mapping[str, Any], limit: Limit, notices: Counter[str]) -> tuple[list[int], list[int]]:
        """The ids and their token types."""
        ids = whole_numbers(values, "input_ids")
        beside = {name: whole_numbers(values, name) for name in BESIDE_IDS if values.get(name) not in (None, "")}
        for name, numbers in beside.items():
            most = 1 if name == "attention_mask" else 255
            if len(numbers) != len(ids) or ((numbers < 0) | (numbers > most)).any():
                raise Broken(f'"{name}" must have a number from 0 to {most} for each of the {len(ids):,} ids.')
        places = np.flatnonzero(beside["attention_mask"]) if "attention_mask" in beside else self._unpadded(ids)
        self._check(ids[places], "input_ids")
        refuse_endless(len(places), limit, "seq_len")
        if len(places) > limit.tokens:
            notices[f"are cut at {limit.cause}"] += 1
            places = self._cut(ids, places, limit.tokens)
        return ids[places].tolist(), beside.get("token_type_ids", np.zeros_like(ids))[places].tolist()

    def labels(self, values: Mapping[str, Any], limit: Limit) -> list[int]:
        """With IGNORE for those between the others that are no targets."""
        labels = whole_numbers(values, "labels")
        self._check(labels[labels != IGNORE], "labels")
        labels = labels[: len(np.trim_zeros(labels != IGNORE, "b"))]
        labels = labels[self._unpadded(labels)]
        refuse_endless(len(labels), limit, "target_len")
        return labels.tolist()

    def closing(self, ids: Sequence[int]) -> int:
        """How many special tokens stand at the end. No tokenizer puts more than two there."""
        return next((count for count, token in enumerate(ids[:-3:-1]) if token not in self._framing), min(2, len(ids)))

    def _check(self, ids: np.ndarray, column: str) -> None:
        if len(wrong := ids[(ids < 0) | (ids >= self._size)]):
            raise Broken(
                f'"{column}" holds the id {wrong[0]}, and the tokenizer has {self._size:,} tokens. Use the one that '
                "made these ids."
            )

    def _unpadded(self, ids: np.ndarray) -> np.ndarray:
        """The places between the padding at both ends. Where that is the end token, its first one ends the text."""
        real = np.flatnonzero(ids != self._pad)
        if not len(real):
            return real
        shared = int(self._pad == self._end)
        return np.arange(len(ids))[max(0, real[0] - shared) : real[-1] + 1 + shared]

    def _cut(self, ids: np.ndarray, places: np.ndarray, size: int) -> np.ndarray:
        """On the tokenizer's side, keeping the special tokens that close that side."""
        ordered = places[::-1] if self._cuts_left else places
        closing = min(size - 1, self.closing(ids[ordered[-2:]].tolist()))
        return np.sort(np.concatenate([ordered[: size - closing], ordered[len(ordered) - closing :]]))


def note_highest_id(tokenizer: Any, sets: Sequence[Stored]) -> None:
    """So that `load_model` gives the embedding a row for it."""
    tokenizer_info(tokenizer).highest_id_in_data = max(int(stored.distinct_ids()[0][-1]) for stored in sets)
