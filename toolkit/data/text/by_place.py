"""Carry on a stored run that divided its corpus at a token, and not by the documents' content."""

import copy
from typing import NamedTuple

import numpy as np

from toolkit import migration
from toolkit.data.config import DataConfig
from toolkit.data.holdout import Holdouts
from toolkit.data.ids import ID, Chunk
from toolkit.data.prepared import Prepared, held_name
from toolkit.data.readers.sources import Source
from toolkit.data.text.encoder import Encoder
from toolkit.data.text.packing import PackedRows, Span, WindowRows
from toolkit.data.text.survey import Split
from toolkit.data.text.tokens import Tokens, tokenized
from toolkit.data.vocabulary import Vocabulary
from toolkit.migration.corpora import Unmarked


class Placed(NamedTuple):
    """A whole source, and where the run divides it."""

    tokens: Tokens
    cut: int
    """Its size, where it is not divided by place."""
    misread: Unmarked | None = None
    """The tokens that the run had, where those were others."""


def placed(source: Source, tokens: Tokens, encoder: Encoder, holdouts: Holdouts, config: DataConfig) -> Placed:
    """Where a stored run misread a source, the tokens that are now left out keep their places, so no row moves."""
    misread = None
    if (tokens.has_marks or source.has_index) and (holdouts.places or holdouts.aliases):
        in_place = tokenized(source, encoder, config.cache, Split(), in_place=True) if tokens.has_marks else tokens
        then = as_it_was_read(in_place, source, encoder.vocabulary)
        is_new = in_place.digest not in holdouts.aliases
        if is_new and then.digest != in_place.digest and holdouts.is_placed(then.digest):
            holdouts.alias(source.label, in_place.digest, then.digest)
        if in_place.digest in holdouts.aliases:
            tokens, misread = in_place, then

    digest = holdouts.known_as(tokens.digest) if misread else tokens.digest
    if not (holdouts.wanted and holdouts.is_placed(digest)):
        return Placed(tokens, tokens.size, misread)
    if not (cut := holdouts.places.get(digest)):
        starts = misread.starts if misread else tokens.starts[:]
        cut = migration.training_tokens(starts, tokens.size, holdouts.fraction)
    holdouts.places[digest] = cut
    return Placed(tokens, cut, misread)


def as_it_was_read(tokens: Tokens | Chunk, source: Source, vocabulary: Vocabulary) -> Unmarked:
    starts = None
    if all(shard.format == ".bin" and not shard.compression for shard in source.shards):
        width = np.dtype(source.config.token_dtype or vocabulary.dtype).itemsize
        starts = np.cumsum([0, *(shard.size // width for shard in source.shards[:-1])]).tolist()
    return Unmarked(tokens, ID, vocabulary, starts)


def as_misread(prepared: Prepared, sources: list[Source], by_place: dict[Source, Placed], seq_len: int) -> Prepared:
    """The same rows and sets with the tokens that the run had, by which its teacher caches know them."""
    train, evals = copy.copy(prepared.train), dict(prepared.evals)
    train.parts = list(train.parts)
    for source, (tokens, cut, misread) in by_place.items():
        if not misread:
            continue
        train.parts[sources.index(source)] = PackedRows(Span(misread, 0, cut), seq_len, misread.digest)
        if cut < tokens.size:
            _, held = Span(misread, 0, tokens.size).split(cut)
            evals[held_name(source, sources)] = WindowRows(held, seq_len, access=source.access)
    return prepared._replace(train=train, evals=evals)
