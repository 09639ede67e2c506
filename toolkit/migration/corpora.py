"""What format 1 read and held out of a corpus."""

import hashlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from toolkit.files import fingerprint
from toolkit.migration.examples import held_size

STREAM_START = 2_000_000  # The tokens that a stream's holdout was a fraction of.
_BLOCK = 2**24


def read_every_file(holdout: Mapping[str, Any] | None) -> bool:
    """Whether these are the holdouts of a format 1 run, which trained on a folder's test files too."""
    return "unconfirmed" in (holdout or {})


class _Array(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, places: slice, /) -> np.ndarray: ...


class _Tokens(Protocol):
    @property
    def ids(self) -> _Array: ...

    @property
    def starts(self) -> _Array: ...


class _Vocabulary(Protocol):
    @property
    def eos(self) -> int: ...

    @property
    def dtype(self) -> str: ...


class Unmarked:
    """A corpus as format 1 had it, from today's tokens with those that are left out still in their places.

    Format 1 trained on every id, padding, headers and a second BOS too. It read no index, and ended a document of a
    .bin file only at an EOS or at the file's end. `files` has where each begins, for a source of such files alone.
    """

    def __init__(self, tokens: _Tokens, id_bits: int, vocabulary: _Vocabulary, files: Sequence[int] | None) -> None:
        self._tokens, self._id_bits, self._files = tokens, id_bits, files
        self._eos, self._dtype = vocabulary.eos, vocabulary.dtype
        self._size, self.ids = len(tokens.ids), self

    def __getitem__(self, places: slice) -> np.ndarray:
        return self._tokens.ids[places].astype(np.int64) & self._id_bits

    @cached_property
    def starts(self) -> np.ndarray:
        if self._files is None:
            return self._tokens.starts[:]
        ends = [at + 1 + np.flatnonzero(self[at : at + _BLOCK] == self._eos) for at in range(0, self._size, _BLOCK)]
        starts = np.union1d(np.concatenate(ends), self._files)
        return starts[starts < self._size]

    @cached_property
    def digest(self) -> str:
        ids = hashlib.sha256()
        for at in range(0, self._size, _BLOCK):
            ids.update(self[at : at + _BLOCK].astype(self._dtype).data)
        starts = hashlib.sha256(self.starts.astype("<i8").data)
        return fingerprint([ids.hexdigest(), starts.hexdigest()])[:12]


def training_tokens(starts: np.ndarray, total: int, fraction: float | None) -> int:
    """Where the held-out end of a corpus began: at the nearest document's start, if one was near."""
    held = held_size(total, fraction, of_tokens=True)
    cut = total - held
    return _nearest(starts, cut, max(2, cut - held // 2), cut + held // 2)


def stream_head(starts: np.ndarray, total: int, fraction: float | None) -> tuple[int, int]:
    """The size that was asked of a stream's held-out start, and where it ended."""
    size = held_size(total, fraction, of_tokens=True)
    return size, _nearest(starts, size, max(2, size // 2), size * 3 // 2)


def _nearest(starts: np.ndarray, wanted: int, low: int, high: int) -> int:
    near = starts[starts.searchsorted(low) : starts.searchsorted(high, "right")]
    return int(near[abs(near - wanted).argmin()]) if len(near) else wanted
