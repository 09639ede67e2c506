"""Cut a corpus's tokens into rows. No target is lost at a row's border."""

import hashlib
import math
from array import array
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Protocol

import numpy as np

from toolkit.access import PRIVATE, Access
from toolkit.console import count, plural
from toolkit.data.rows import IGNORE, Row, make_row
from toolkit.loader.data import DataInfo


class _Ids(Protocol):
    def __getitem__(self, places: slice, /) -> np.ndarray: ...


class _Starts(_Ids, Protocol):
    def searchsorted(self, values: tuple[int, int], /) -> np.ndarray: ...


class Documents(Protocol):
    """Tokens end to end, and where each document starts among them."""

    @property
    def ids(self) -> _Ids: ...

    @property
    def starts(self) -> _Starts: ...


@dataclass
class Span:
    """The tokens from `begin` to `end`."""

    tokens: Documents
    begin: int
    end: int

    def starts(self, begin: int, end: int) -> np.ndarray:
        low, high = self.tokens.starts.searchsorted((begin, end))
        return self.tokens.starts[low:high]

    def row(self, begin: int, end: int) -> Row:
        return make_row(self.tokens.ids[begin:end], self.starts(begin, end) - begin)

    def summary(self, note: str) -> str:
        low, high = self.tokens.starts.searchsorted((self.begin + 1, self.end))
        documents = 1 + int(high - low)
        size = f"{plural(documents, 'document')}, {count(self.end - self.begin)} tokens"
        return f"{size} ({note})" if note else size

    def split(self, cut: int) -> tuple["Span", "Span"]:
        """The tokens before `cut`, and the rest. Inside a document they overlap by one, so that no target is lost."""
        at_border = len(self.starts(cut, cut + 1))
        return Span(self.tokens, self.begin, cut), Span(self.tokens, cut if at_border else cut - 1, self.end)


class PackedRows(DataInfo):
    """Training rows of `seq_len` inputs. A document that goes on in the next row restarts its positions there."""

    seq_len: int

    def __init__(self, span: Span, seq_len: int, tokens_digest: str = "", note: str = "") -> None:
        self.span, self.seq_len, self.tokens_digest, self.note = span, seq_len, tokens_digest, note

    def summary(self) -> str:
        return self.span.summary(self.note)

    @property
    def digest(self) -> str:
        return f"{self.tokens_digest} {self.span.end} {self.seq_len}"

    def __len__(self) -> int:
        return math.ceil((self.span.end - self.span.begin - 1) / self.seq_len)

    def __getitem__(self, index: int) -> Row:
        begin = self.span.begin + range(len(self))[index] * self.seq_len
        return self.span.row(begin, min(begin + self.seq_len + 1, self.span.end))


class WindowRows(DataInfo):
    """Evaluation rows. A document that fits a row stays whole; a longer one is cut every `seq_len` targets."""

    def __init__(self, span: Span, seq_len: int, note: str = "", access: Access = PRIVATE) -> None:
        self.span, self.note, self.access = span, note, access
        self.borders, room = array("q"), 0
        starts = map(int, span.starts(span.begin + 1, span.end))
        for begin, end in pairwise(chain([span.begin], starts, [span.end])):
            for start in range(begin, end - 1, seq_len):
                targets = min(seq_len, end - 1 - start)
                if targets > room:
                    self.borders.append(start)
                    room = seq_len
                room -= targets
        self.borders.append(span.end - 1)

    def __len__(self) -> int:
        return len(self.borders) - 1

    def summary(self) -> str:
        return self.span.summary(self.note)

    @cached_property
    def digest(self) -> str:
        span = self.span
        digest = hashlib.sha256(np.asarray(span.tokens.ids[span.begin : span.end], "<u4").tobytes())
        digest.update((span.starts(span.begin, span.end) - span.begin).tobytes())
        digest.update((np.asarray(self.borders) - span.begin).tobytes())
        return digest.hexdigest()[:24]

    def __getitem__(self, index: int) -> Row:
        index = range(len(self))[index]
        row = self.span.row(self.borders[index], self.borders[index + 1] + 1)
        # A document's last token predicts nothing. Any other without a target is context for a later one.
        is_used = (row["targets"] != IGNORE) | (np.append(row["position_ids"][1:], 0) > 0)
        is_used[0] |= not is_used.any()
        return {key: values[is_used] for key, values in row.items()}
