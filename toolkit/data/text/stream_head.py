"""A stream's held-out part, which is its start."""

import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from toolkit import migration
from toolkit.data.holdout import Choice, Head, Holdouts, key_of_ids
from toolkit.data.ids import LEFT_OUT, Chunk, has_marks, kept_signed
from toolkit.data.readers.records import Omissions
from toolkit.data.readers.sources import Source
from toolkit.data.text.by_place import as_it_was_read
from toolkit.data.text.documents import Document, blocks_of
from toolkit.data.text.packing import Span
from toolkit.data.text.stream import ShardReader
from toolkit.data.text.survey import (
    MOST_CHARACTERS,
    MOST_IDS,
    Split,
    kept_documents,
    refuse_empty,
    source_documents,
    too_little,
)
from toolkit.data.text.tokens import text_keys
from toolkit.data.vocabulary import Vocabulary


def held_documents(source: Source, vocabulary: Vocabulary | None, holdouts: Holdouts) -> tuple[list[Document], bool]:
    """The first documents, and whether the last of them is whole. They are a share of the stream's start."""
    omitted = Omissions(source.config.skip_broken)
    found: list[Document] = []
    total, most = 0, MOST_CHARACTERS
    for value, where in kept_documents(source_documents(source, vocabulary, omitted)):
        blocks = []
        for block in blocks_of(value):
            most = MOST_CHARACTERS if isinstance(block, str) else MOST_IDS
            blocks.append(block[: 2 * most - total])
            if (total := total + len(blocks[-1])) == 2 * most:
                break
        found.append(Document("".join(blocks) if isinstance(blocks[0], str) else np.concatenate(blocks), where))
        if total == 2 * most:
            break
    if not total:
        raise refuse_empty(source, omitted)
    size = holdouts.size(total, 3, most)
    if total - size < 2:
        raise too_little(source)
    ends = np.cumsum([len(value) for value, _ in found])
    nearest = int(np.abs(ends - size).argmin())
    if abs(ends[nearest] - size) <= size // 2 and ends[nearest] < total:
        return found[: nearest + 1], True
    last = int(ends.searchsorted(size))
    value, where = found[last]
    return [*found[:last], Document(value[: size - (ends[last] - len(value))], where)], False


def text_split(source: Source, holdouts: Holdouts) -> Split:
    held, is_whole = held_documents(source, None, holdouts)
    whole = len(held) if is_whole else len(held) - 1
    return Split(dict.fromkeys(range(whole), 0), starts={} if is_whole else {whole: len(held[-1].value)})


def first_tokens(readers: list[ShardReader], limit: int) -> list[np.ndarray]:
    """The signed ids of each of the first shards, up to `limit` in all."""
    heads = []
    for reader in readers:
        chunks = [np.empty(0, np.int32)]
        for chunk in reader.chunks(quiet=True):
            chunks.append(chunk.signed()[:limit])
            if not (limit := limit - len(chunks[-1])):
                break
        heads.append(np.concatenate(chunks))
        if not limit:
            break
    return heads


def is_marked(readers: list[ShardReader]) -> bool:
    """Whether a stream's start has tokens that are not trained on."""
    return has_marks(Chunk.from_signed(np.concatenate(first_tokens(readers, migration.STREAM_START))).ids)


def head_of(tokens: np.ndarray, size: int, cut: int) -> Head:
    return {"size": size, "cut": cut, "digest": hashlib.sha256(tokens[: cut + 1].tobytes()).hexdigest()[:24]}


def stored(readers: list[ShardReader], heads: list[Head]) -> Head | None:
    """Among the held-out starts of a run, the one that this stream has."""
    if not heads:
        return None
    tokens = np.concatenate(first_tokens(readers, 1 + max(head["cut"] for head in heads)))
    return next((head for head in heads if head == head_of(tokens, head["size"], head["cut"])), None)


def find(readers: list[ShardReader], holdouts: Holdouts, key: Callable[[int], str]) -> Head:
    """The stored held-out start that this stream has, or else a new one. `key` gives its identity with a size."""
    if head := stored(readers, holdouts.heads):
        return head
    found = None
    if holdouts.places:
        tokens = np.concatenate(first_tokens(readers, migration.STREAM_START))
        then = as_it_was_read(Chunk.from_signed(tokens), readers[0].source, readers[0].encoder.vocabulary)
        size, cut = migration.stream_head(then.starts, len(tokens), holdouts.fraction)
        found = head_of(tokens, size, cut) if holdouts.is_placed(key(size)) else None
    holdouts.heads.append(found or choose_head(readers, holdouts))
    return holdouts.heads[-1]


def choose_head(readers: list[ShardReader], holdouts: Holdouts) -> Head:
    """The tokens that lie wholly within the held-out text."""
    source, encoder = readers[0].source, readers[0].encoder
    held, is_whole = held_documents(source, encoder.vocabulary, holdouts)
    parts = list(encoder.parts(held))
    own = encoder.encode(parts).kept().signed()
    read, places = _first_kept(readers, len(own) + 1)
    tokens = kept_signed(read)
    common = min(len(own), len(tokens))
    cut = len(own) if is_whole else int(np.append(own[:common] != tokens[:common], True).argmax()) - 1
    if cut < 1 or cut >= len(tokens):
        raise too_little(source)
    holdouts.choices.append(Choice(source.label, **text_keys(parts)))
    starts = np.flatnonzero(read < 0)  # A document's padding stays on its side.
    cut = int(starts[starts.searchsorted(places[cut - 1], "right")] if tokens[cut] < 0 else places[cut])
    return head_of(read, cut, cut)


def _first_kept(readers: list[ShardReader], wanted: int) -> tuple[np.ndarray, np.ndarray]:
    """A start of the stream in which `wanted` tokens are not left out, if it has as many, and the places of those."""
    limit = wanted
    while True:
        read = np.concatenate(first_tokens(readers, limit))
        places = np.flatnonzero(Chunk.from_signed(read).ids & LEFT_OUT == 0)
        if len(places) >= wanted or len(read) < limit:
            return read, places
        limit *= 4


class Held(NamedTuple):
    span: Span
    counts: list[int]
    """For each shard, the tokens that it gives to the span."""
    keys: np.ndarray
    """Of its whole documents."""

    def taken_from(self, readers: list[ShardReader]) -> list[ShardReader]:
        """The readers without these tokens."""
        pairs = zip(readers, self.counts, strict=True)
        return [reader._replace(held_out=count) for reader, count in pairs]


def hold_out(readers: list[ShardReader], cut: int) -> Held:
    """The first `cut` tokens."""
    heads = first_tokens(readers, cut + 1)
    own, after = np.split(np.concatenate(heads), [cut])
    tokens = kept_signed(np.concatenate([own, after[after >= 0]]))  # Inside a document, one more is a target.
    ids, starts = Chunk.from_signed(tokens)
    if len(ids) == len(starts):
        raise too_little(readers[0].source)
    held = np.split(tokens, starts[1:])
    keys = np.fromiter(map(key_of_ids, held if (after < 0).any() else held[:-1]), np.uint64)
    span = Span(Chunk(ids, starts), 0, len(ids))
    skipped = np.minimum(np.cumsum([len(head) for head in heads]), cut)
    counts = [*np.diff(skipped, prepend=0).tolist(), *[0] * (len(readers) - len(heads))]
    return Held(span, counts, keys)
