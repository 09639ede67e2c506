"""From a document to tokens, in flat memory however long it is."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

import numpy as np

from toolkit.data.any_tokenizer import OwnTokenizer
from toolkit.data.ids import LEFT_OUT, Chunk
from toolkit.data.readers.records import RECORD_LIMIT, too_large
from toolkit.data.text.documents import Document, blocks_of
from toolkit.data.tokenizer_state import state_digest
from toolkit.data.vocabulary import Tokenizer, Vocabulary, plain_backend
from toolkit.errors import UsageError
from toolkit.files import fingerprint

PART = 12_000  # A long document is tokenized in parts of about this many characters, side by side.
BATCH = 2**20
_CONTEXT = 64
_BYTES_PROBE = "A a é\n"
_BORDERS = (re.compile(r"(?<=\S)\s"), re.compile(r"(?<=\w)\W"), re.compile(r"(?s)."))

Ids = list[int] | np.ndarray


class Part(NamedTuple):
    """A document, or a stretch of one."""

    body: str | np.ndarray
    first: bool = True
    last: bool = True
    context: str = ""
    """The text just before, which is tokenized along with the body and then dropped."""


class Encoder:
    """A document is the tokenizer's own encoding of its text, ending in exactly one EOS. Ids stay as they are."""

    def __init__(self, tokenizer: Tokenizer, special_tokens: bool = False) -> None:
        self._own = tokenizer if isinstance(tokenizer, OwnTokenizer) else None
        if self._own and special_tokens:
            raise UsageError(f"{self._own.kind}.encode alone decides how text is read. Drop --data.special_tokens.")
        self.tokenizer, self.special_tokens = tokenizer, special_tokens
        self.eos = tokenizer.eos_token_id
        self.vocabulary = Vocabulary.of(tokenizer)
        self.backend = plain_backend(tokenizer) if hasattr(tokenizer, "backend_tokenizer") else None
        if self.backend:
            self.backend.encode_special_tokens = not special_tokens
        self._is_bytes = False
        self.prefix, suffix = self._frame()
        self.suffix = [each for each in suffix if each != self.eos] + [self.eos]
        self.fingerprint = fingerprint(self._rules(), self.prefix, self.suffix)
        """Part of a stream's identity."""
        self.cache_key = self.fingerprint if self.backend else fingerprint(self.fingerprint, state_digest(tokenizer))
        """A vocabulary does not tell how Python code splits a text."""
        if self.backend and self.vocabulary.size == 257 and not special_tokens:
            self._is_bytes = list(self.ids([_BYTES_PROBE])[0]) == list(_BYTES_PROBE.encode())

    def _frame(self) -> tuple[list[int], list[int]]:
        """The ids that the tokenizer puts before a text, and after it."""
        if self._own:
            return self._own.build_inputs_with_special_tokens([]), []
        for probe in ("a é\n", *sorted(self.tokenizer.get_vocab())):  # A small alphabet may drop or refuse the first.
            with suppress(Exception):
                bare, dressed = list(self.ids([probe])[0]), self.tokenizer(probe)["input_ids"]
                for at in range(len(dressed)):
                    if bare and dressed[at : at + len(bare)] == bare:
                        return dressed[:at], dressed[at + len(bare) :]
        raise UsageError(f"{type(self.tokenizer).__name__} gives no ids for plain text. Use another tokenizer.")

    def _rules(self) -> object:
        if self.backend:
            return self.backend.to_str()
        return self._own.behaviour() if self._own else sorted(self.tokenizer.get_vocab().items())

    def ids(self, texts: list[str]) -> list[Ids]:
        if self._own:
            return [self._own.bare_ids(text) for text in texts]
        if self._is_bytes:
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if self.backend:
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        options = {"add_special_tokens": False, "split_special_tokens": not self.special_tokens, "verbose": False}
        return self.tokenizer(texts, **options)["input_ids"] if texts else []

    def _ids_at_once(self, text: str) -> list[int]:
        """On this thread: a batch would queue behind the large ones that keep the tokenizer's threads busy."""
        if self.backend and not self._is_bytes:
            return self.backend.encode(text, add_special_tokens=False).ids
        return list(self.ids([text])[0])

    def parts(self, found: Iterable[Document]) -> Iterator[Part]:
        for value, where in found:
            blocks = blocks_of(value)
            head = next(blocks)
            if not isinstance(head, str):
                yield Part(head)
                yield from (Part(ids, first=False) for ids in blocks)
            elif isinstance(value, str) and len(value) < 2 * PART:
                yield Part(value)
            else:
                yield from self._cut(chain([head], blocks), where)

    def _cut(self, blocks: Iterable[str], where: str) -> Iterator[Part]:
        text, context, reach = "", "", PART
        for block in blocks:
            text, start = text + block, 0
            while len(text) - start > reach + PART // 2:
                if (cut := self._border(text, start + reach)) is None:
                    if (reach := reach + PART) > RECORD_LIMIT:
                        raise too_large(where)
                    continue
                yield Part(text[start:cut], first=not context, last=False, context=context)
                context, start, reach = text[cut - _CONTEXT : cut], cut, PART
            text = text[start:]
        yield Part(text, first=not context, context=context)

    def _border(self, text: str, near: int) -> int | None:
        """A place to cut where this tokenizer ends a token anyway, whatever follows."""
        for pattern in _BORDERS:
            for _, match in zip(range(16), pattern.finditer(text, near, near + PART // 4), strict=False):
                cut = match.start()
                windows = (
                    text[cut - back : cut + ahead] for back in (_CONTEXT, 2 * _CONTEXT + 1) for ahead in (0, _CONTEXT)
                )
                short, short_on, long, long_on = map(self._ids_at_once, windows)
                ends_here = short_on[: len(short)] == short and long_on[: len(long)] == long
                if ends_here and short_on[len(short) :] == long_on[len(long) :]:
                    return cut
        return None

    def _without_prefix(self, ids: Ids) -> Ids:
        """Text that spells the BOS which the tokenizer adds would have it twice."""
        size, end = len(self.prefix), 0
        while size and list(ids[end : end + size]) == self.prefix:
            end += size
        return [*(each | LEFT_OUT for each in ids[:end]), *ids[end:]] if end else ids

    def encode(self, parts: list[Part]) -> Chunk:
        texts = [part for part in parts if isinstance(part.body, str)]
        contexts = [part.context for part in texts if part.context]
        encoded = self.ids([f"{part.context}{part.body}" for part in texts] + contexts)
        bodies, dropped = iter(encoded[: len(texts)]), iter(encoded[len(texts) :])
        pieces, starts, size = [], [], 0
        for part in parts:
            if part.first:
                starts.append(size)
            if isinstance(part.body, str):
                ids = next(bodies)
                own = self._framed(ids[len(next(dropped)) :] if part.context else ids, part)
            else:
                own = [part.body]
            pieces += [np.asarray(piece, np.int32) for piece in own if len(piece)]
            size += sum(map(len, own))
        return Chunk(np.concatenate(pieces or [np.empty(0, np.int32)]), np.array(starts, np.int64))

    def _framed(self, ids: Ids, part: Part) -> list[Ids]:
        """A part's ids, with the tokens that open and end a document where it is at such an end."""
        if self.special_tokens:
            while part.last and len(ids) and ids[-1] == self.eos:
                ids = ids[:-1]
            if part.first:
                ids = self._without_prefix(ids)
        return [self.prefix if part.first else [], ids, self.suffix if part.last else []]


def batched(parts: Iterable[Part], size: int = BATCH) -> Iterator[list[Part]]:
    batch, filled = [], 0
    for part in parts:
        batch.append(part)
        if (filled := filled + len(part.body) + 16) >= size:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
