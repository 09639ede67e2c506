"""Examples that are token ids already."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from toolkit.data.examples.fitting import refuse_endless
from toolkit.data.examples.forms import Broken, Dropped, Limit, Notes, parsed
from toolkit.data.examples.store import Example, Stored
from toolkit.data.ids import whole_numbers
from toolkit.data.readers.records import Values
from toolkit.data.rows import IGNORE
from toolkit.data.vocabulary import Tokenizer, Vocabulary
from toolkit.loaded_info import tokenizer_info

_TARGET_MASKS = ("completion_mask", "assistant_masks", "loss_mask")
BESIDE_CAUSAL_IDS = ("labels", "attention_mask", "position_ids", "seq_lengths", *_TARGET_MASKS)
BESIDE_IDS = ("attention_mask", "token_type_ids")
_HIGHEST = {"token_type_ids": 255, "attention_mask": 1, **dict.fromkeys(_TARGET_MASKS, 1)}


class TokenRows:
    """Ids stay as they are, less their padding."""

    def __init__(self, tokenizer: Tokenizer, end: int | None = None) -> None:
        self._size = Vocabulary.of(tokenizer).size
        self._pad = tokenizer.pad_token_id
        self._end = tokenizer.eos_token_id if end is None else end
        self._cuts_left = tokenizer.truncation_side == "left"
        self._framing = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id} | {self._end}

    def causal(self, values: Values, notes: Notes) -> Example:
        """As in transformers, a label stands at the place of its own token. Without labels or a mask, all count."""
        notes.unread += [name for name in _filled(values) if name not in ("input_ids", *BESIDE_CAUSAL_IDS)]
        columns = _aligned(values, [name for name in BESIDE_CAUSAL_IDS if name != "seq_lengths"])
        if "attention_mask" in columns:
            columns = {name: column[columns["attention_mask"] == 1] for name, column in columns.items()}
        if len(_column(values, "seq_lengths")) > 1 or (np.diff(columns.get("position_ids", ())) != 1).any():
            raise Broken("it holds several examples, packed. Give each a row of its own.")
        ids = columns["input_ids"]
        self._check(ids, "input_ids")

        labels = columns.get("labels", ids)
        is_target = labels != IGNORE
        if (labels != ids)[is_target].any():
            raise Broken(f"a label is neither {IGNORE} nor the input id at its own place. Labels must not be shifted.")
        for name in columns.keys() & set(_TARGET_MASKS):
            is_target &= columns[name] == 1
        is_target[:1] = False
        if not is_target.any():
            raise Dropped("example| with no answer")
        return Example(ids, is_target)

    def inputs(self, values: Values, limit: Limit, notes: Notes) -> tuple[list[int], list[int]]:
        """An encoder's ids, and their token types."""
        columns = _aligned(values, BESIDE_IDS)
        ids = columns["input_ids"]
        places = np.flatnonzero(columns["attention_mask"]) if "attention_mask" in columns else self._unpadded(ids)
        self._check(ids[places], "input_ids")
        refuse_endless(len(places), limit, "seq_len")
        if len(places) > limit.tokens:
            notes.notices.append(f"are cut at {limit.cause}")
            places = self._cut(ids, places, limit.tokens)
        types = columns.get("token_type_ids", np.zeros_like(ids))
        return ids[places].tolist(), types[places].tolist()

    def labels(self, values: Values, limit: Limit) -> list[int]:
        """A decoder's targets, with IGNORE for those between the others that are none."""
        labels = _column(values, "labels")
        self._check(labels[labels != IGNORE], "labels")
        labels = labels[: len(np.trim_zeros(labels != IGNORE, "b"))]
        labels = labels[self._unpadded(labels)]
        refuse_endless(len(labels), limit, "target_len")
        return labels.tolist()

    def closing(self, ids: Sequence[int]) -> int:
        """How many special tokens stand at the end. No tokenizer puts more than two there."""
        count = 0
        while count < min(2, len(ids)) and ids[-1 - count] in self._framing:
            count += 1
        return count

    def _check(self, ids: np.ndarray, column: str) -> None:
        if len(wrong := ids[(ids < 0) | (ids >= self._size)]):
            raise Broken(
                f'"{column}" has the id {wrong[0]}, and the tokenizer has {self._size:,} tokens. Use the one that '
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


def _filled(values: Values) -> list[str]:
    return [name for name, value in values.items() if not _is_blank(value)]


def _is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def _column(values: Values, name: str) -> np.ndarray:
    """Empty where the record lacks it."""
    if _is_blank(values.get(name)):
        return np.empty(0, np.int64)
    with suppress(Broken):
        if (numbers := whole_numbers(parsed(values[name]), is_mask=name in _HIGHEST)) is not None:
            return numbers
    raise Broken(f'"{name}" is not a flat list of whole numbers.')


def _aligned(values: Values, beside: Iterable[str]) -> dict[str, np.ndarray]:
    """The input_ids, and those of the columns `beside` them that the record has, each with a number for each id."""
    ids = _column(values, "input_ids")
    columns = {name: _column(values, name) for name in beside if not _is_blank(values.get(name))}
    for name, column in columns.items():
        if len(column) != len(ids):
            raise Broken(f"it has {len(ids):,} input_ids and {len(column):,} {name}, where each id needs one.")
        if name in _HIGHEST and ((column < 0) | (column > _HIGHEST[name])).any():
            raise Broken(f'"{name}" must have a number from 0 to {_HIGHEST[name]} for each of the {len(ids):,} ids.')
    return {"input_ids": ids, **columns}


def note_highest_id(tokenizer: Tokenizer, sets: Iterable[Stored]) -> None:
    tokenizer_info(tokenizer).highest_id_in_data = max(int(stored.distinct_ids()[0][-1]) for stored in sets)
