"""The rows of a set of examples, and their padding into batches."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from toolkit.access import Access
from toolkit.console import count, plural
from toolkit.data.examples.forms import Form
from toolkit.data.examples.questions import Questions
from toolkit.data.examples.store import Stored
from toolkit.data.readers.records import unread_note
from toolkit.data.rows import Row
from toolkit.files import fingerprint
from toolkit.loader.data import DataInfo


class ExampleRows(DataInfo):
    """All of a source's examples but those `held` out; or with `only_held`, just those."""

    has_sizes = True

    def __init__(
        self, stored: Stored, form: Form, access: Access, held: np.ndarray, only_held: bool = False, note: str = ""
    ) -> None:
        if only_held:
            held = held[stored.lengths()[held] > 0]
        self.stored, self.form, self.access = stored, form, access
        self.held, self.only_held, self.note = held, only_held, note
        self._kept_before = held - np.arange(len(held))
        self.longest = int(self.own(stored.lengths()).max())
        self.questions: Callable[[], Questions] | None = None
        """Prepares those of an evaluation set."""

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "questions": None}  # A loader's worker needs no source.

    @property
    def digest(self) -> str:
        return fingerprint(self.stored.digest, hashlib.sha256(self.held.tobytes()).hexdigest(), self.only_held)

    def own(self, values: np.ndarray) -> np.ndarray:
        """Of a value for each of the source's examples, those of these rows."""
        return values[self.held] if self.only_held else np.delete(values, self.held)

    def records(self) -> np.ndarray:
        """The numbers of the records that these rows come from."""
        return np.unique(self.own(self.stored.record_numbers()))

    def __len__(self) -> int:
        return len(self.held) if self.only_held else len(self.stored) - len(self.held)

    def __getitem__(self, index: int) -> Row:
        example = self.stored[int(self._places(range(len(self))[index]))]
        return self.form.row(example) if len(example.ids) else self.form.blank_row()

    def _places(self, indices: Any) -> Any:
        """Among the source's examples, of one row or an array of them."""
        return self.held[indices] if self.only_held else indices + self._kept_before.searchsorted(indices, side="right")

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        return self.stored.sizes(self._places(np.array(indices)))

    def longest_rows(self) -> list[int]:
        return [int(self.own(self.stored.lengths()).argmax())]

    def summary(self) -> str:
        examples = len(self) - (len(self.stored) - self.stored.records)
        size = f"{plural(examples, 'example')}, {count(int(self.own(self.stored.lengths()).sum()))} tokens"
        notes = [self.note] if self.only_held else [self.note, unread_note(self.stored.unread)]
        return size + "".join(f" ({note})" for note in notes if note)


def padded(rows: list[Row], key: str, value: int, side: str = "right") -> Tensor:
    return pad_sequence([torch.as_tensor(row[key], dtype=torch.long) for row in rows], True, value, side)


def encoder_inputs(rows: list[Row], pad: int, side: str = "right") -> dict[str, Tensor]:
    masks = [{"mask": np.ones(len(row["input_ids"]))} for row in rows]
    return {"input_ids": padded(rows, "input_ids", pad, side), "attention_mask": padded(masks, "mask", 0, side)}
