"""Documents to pretrain on: found, held out, tokenized and cut into rows."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from toolkit import migration
from toolkit.console import log
from toolkit.data.cache import content_key, reading_settings
from toolkit.data.config import DataConfig
from toolkit.data.holdout import NATURAL, Choice, Holdouts, say_misread
from toolkit.data.ids import ID
from toolkit.data.mixture import Mixture
from toolkit.data.origin import Origin
from toolkit.data.prepared import (
    Prepared,
    check_text,
    find_sources,
    held_name,
    overlap_note,
    say_only_held_is_scored,
    set_name,
)
from toolkit.data.previews import show_row
from toolkit.data.readers.records import Omissions, unread_note
from toolkit.data.readers.shards import FileShard
from toolkit.data.readers.sources import Source, reading
from toolkit.data.rows import PackedRows, Span, WindowRows, collate_rows
from toolkit.data.text import stream_head
from toolkit.data.text.demo import python_text
from toolkit.data.text.documents import Document, Encoder, blocks_of
from toolkit.data.text.stream import Stop, Stream
from toolkit.data.text.survey import Split, Survey, refuse_empty, source_documents
from toolkit.data.text.tokens import Tokens, tokenized
from toolkit.data.vocabulary import Vocabulary
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint
from toolkit.migration import corpora
from toolkit.runtime.stored import decision
from toolkit.settings import derive

MOSTLY = 0.5  # Of a default holdout's sentences, the share in training beyond which it is refused.
TEXT_ROW = 512  # Tokens in a row, for a config whose default length is meant for examples.


class Corpus:
    """The documents that a DataConfig points at. With no data at all, it is text that comes with Python."""

    def __init__(self, config: DataConfig, *, eval_only: bool = False) -> None:
        check_text(config, eval_only)
        if not config.seq_len:
            derive(config, "seq_len", TEXT_ROW)
        self._only_evals = eval_only and (config.validation is not None or config.test is not None)
        if config.train is None and not self._only_evals:
            config = replace(config, train=python_text())
        self.config, self._eval_only = config, eval_only
        self.train, self.evals = find_sources(config)
        self.holdouts = Holdouts(config, decision("holdout"))
        self.access = Access.to_all(source.access for source in self.train)
        self.tokenizer: dict[str, Any] | None = None
        """The one that was learnt from this corpus, as the run stores it."""
        self._chosen: set[Source] = set()

    # What a tokenizer learns from

    def fingerprint(self) -> str:
        """Of the text that `texts` draws on."""
        splits = [vars(split) for split in self._text_splits().values()]
        return fingerprint([self._key(source) for source in self.train], splits)

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters, none of them held out: an equal part from the start of each training source."""
        share = limit // len(self.train)
        splits = self._text_splits()
        held = {text for source in self.train if source.streaming for text in _held_texts(source, splits[source])}
        for source, split in splits.items():
            room = share
            for text in _training_texts(source, split, held):
                yield text
                if (room := room - len(text)) <= 0:
                    log.info("The tokenizer learns from the first %d MB of %s.", share >> 20, source.label)
                    break

    def _text_splits(self) -> dict[Source, Split]:
        if self.holdouts.places or not self.holdouts.wanted:
            return {source: Split() for source in self.train}
        if not self.config.streaming:
            return {survey.source: split for survey, split in self._splits(self.train, None).items()}
        return {source: stream_head.text_split(source, self.holdouts) for source in self.train}

    def _key(self, source: Source) -> str:
        if not source.streaming:
            return content_key(source, self.config.cache)
        with reading(source.shards[0], source.config):
            ends = source.shards[0].glance(), source.shards[-1].glance()
        return fingerprint(ends, [shard.size for shard in source.shards], reading_settings(source.config))

    # Rows

    def prepare(self, tokenizer: Any, seed: int = 0, shuffle: bool = True) -> Prepared:
        """Rows for `Trainer`. A stream takes its order from `seed` and `shuffle`."""
        sources = self.evals + ([] if self._only_evals else self.train)
        encoders = {literal: Encoder(tokenizer, literal) for literal in {s.config.special_tokens for s in sources}}
        self._encoders = {source: encoders[source.config.special_tokens] for source in sources}
        self._misread: dict[Source, corpora.Unmarked] = {}
        train: Any = None
        held: dict[Source, tuple[Span, str]] = {}
        if not self._only_evals:
            train = self._stream(held, seed if shuffle else None) if self.config.streaming else self._mixture(held)
            train.origin = Origin(self.holdouts, self.access, self.tokenizer, partial(self._again, tokenizer))
        if self._eval_only and held:
            say_only_held_is_scored()
        evals = {held_name(source, self.train): self._rows(source, *found) for source, found in held.items()}
        for source in self.evals:
            span = self._span(source, Split())
            notes = self._overlap(source) or self._repeats(span), unread_note(span.tokens.meta["unread"])
            evals[set_name(source)] = self._rows(source, span, "; ".join(filter(None, notes)))
        names = [source.name for source in self.train]
        prepared = Prepared(train, evals, names, collate_rows, partial(show_row, tokenizer))
        if self._misread:
            train.origin.misread = partial(self._as_misread, prepared)
        return prepared

    def _as_misread(self, prepared: Prepared) -> Prepared:
        """The same rows and sets with the tokens that format 1 gave them, by which its teacher caches know them."""
        train, evals, seq_len = copy.copy(prepared.train), dict(prepared.evals), self.config.seq_len
        train.parts = list(train.parts)
        for source, then in self._misread.items():
            index = self.train.index(source)
            span = train.parts[index].span
            train.parts[index] = PackedRows(Span(then, 0, span.end), seq_len)
            if span.end < (total := span.tokens.meta["tokens"]):
                evals[held_name(source, self.train)] = self._rows(source, Span(then, 0, total).split(span.end)[1], "")
        return prepared._replace(train=train, evals=evals)

    def _again(self, tokenizer: Any, holdouts: dict[str, Any]) -> Prepared:
        other = copy.copy(self)
        other.holdouts, other._chosen = Holdouts(self.config, holdouts), set()
        return other.prepare(tokenizer)

    def _rows(self, source: Source, span: Span, note: str) -> WindowRows:
        return WindowRows(span, self.config.seq_len, note, source.access)

    def _span(self, source: Source, split: Split) -> Span:
        tokens = Tokens(tokenized(source, self._encoders[source], self.config.cache, split))
        if lost := tokens.omitted.describe():
            log.warning("%s: skipped %s.", source.label, lost)
        return Span(tokens, 0, tokens.meta["tokens"])

    def _splits(self, sources: list[Source], vocabulary: Vocabulary | None) -> dict[Survey, Split]:
        """A source that still has some of what was held out keeps that. Any other gives its end."""
        surveys = [Survey(source, vocabulary, self.config.cache) for source in sources]
        for survey in [survey for survey in surveys if not survey.split(self.holdouts).scored]:
            survey.hold_out_end(self.holdouts)
            self._chosen.add(survey.source)
        return {survey: survey.split(self.holdouts) for survey in surveys}

    def _mixture(self, held: dict[Source, tuple[Span, str]]) -> Mixture:
        holdouts, spans = self.holdouts, {}
        for source in self.train if holdouts.places or not holdouts.wanted else ():
            whole = self._as_it_was_cut(source, self._span(source, Split()))
            if not holdouts.wanted:
                spans[source] = whole
            elif (cut := self._place(source, whole)) < whole.end:
                spans[source], rest = whole.split(cut)
                held[source] = rest, "held out"
        rest_of_them = [source for source in self.train if source not in spans]
        for survey, split in self._splits(rest_of_them, self._encoders[self.train[0]].vocabulary).items():
            source = survey.source
            spans[source] = self._span(source, split)
            ours, theirs = spans[source].tokens, Tokens(spans[source].tokens.folder, "held")
            held[source] = Span(theirs, 0, theirs.meta["tokens"]), f"held out: {survey.describe(split)}".rstrip(": ")
            if source in self._chosen:
                keys = (theirs.sample("records").keys, theirs.sample("passages").keys, ours.sample("passages").keys)
                holdouts.choices.append(Choice(source.label, *keys))

        parts, sources = {}, []
        for source in self.train:
            span = spans[source]
            for sample in (span.tokens.sample("records"), span.tokens.sample("passages")):
                holdouts.trained.add(sample.keys, sample.bound)
            parts[source] = PackedRows(span, self.config.seq_len, unread_note(span.tokens.meta["unread"]))
            sources.append({"size": span.end, "digest": self._known_as(source, span)})
        for source in rest_of_them:
            span, note = held[source]
            held[source] = span, "; ".join(filter(None, [note, self._repeats(span, refuse=source in self._chosen)]))
        return Mixture(parts, {"seq_len": self.config.seq_len, "sources": sources}, Origin(holdouts, self.access))

    def _as_it_was_cut(self, source: Source, whole: Span) -> Span:
        """Where a stored run misread a source, the tokens that are now left out keep their places, so no row moves."""
        holdouts, encoder = self.holdouts, self._encoders[source]
        may_differ = whole.tokens.meta["marked"] or _has_index(source)
        if not (may_differ and (holdouts.places or holdouts.aliases)):
            return whole
        tokens = whole.tokens
        if tokens.meta["marked"]:
            tokens = Tokens(tokenized(source, encoder, self.config.cache, Split(), in_place=True))
        files = corpora.bin_files(source.shards, source.config.token_dtype, encoder.vocabulary)
        then, digest = corpora.Unmarked(tokens, ID, encoder.vocabulary, files), tokens.meta["digest"]
        if digest not in holdouts.aliases:
            if then.meta["digest"] == digest or not holdouts.is_placed(then.meta["digest"]):
                return whole
            holdouts.alias(source.label, digest, then.meta["digest"])
        self._misread[source] = then
        return Span(tokens, 0, tokens.meta["tokens"])

    def _known_as(self, source: Source, span: Span) -> str:
        digest = span.tokens.meta["digest"]
        return self.holdouts.aliases[digest] if source in self._misread else digest

    def _place(self, source: Source, whole: Span) -> int:
        """The token at which a source that is divided by place is cut; for any other, its end."""
        holdouts, digest = self.holdouts, self._known_as(source, whole)
        if not holdouts.is_placed(digest):
            return whole.end
        tokens = self._misread.get(source, whole.tokens)
        cut = holdouts.places.get(digest) or migration.training_tokens(tokens.starts, whole.end, holdouts.fraction)
        holdouts.places[digest] = cut
        return cut

    def _repeats(self, scored: Span, refuse: bool = False) -> str:
        """For the summary, how much of a set's text is trained on, where that is more than usual."""
        samples = [scored.tokens.sample(kind).keys for kind in ("passages", "records")]
        keys = samples[0] if len(samples[0]) else samples[1]
        share = max(known.share_of(keys) for known in (self.holdouts.trained, self.holdouts.before))
        if refuse and share > MOSTLY:
            raise UsageError(
                f"The text repeats itself: {share:.0%} of the sentences that would be held out are trained on too. "
                "Tell its documents apart with --data.documents, so that their copies are found; or give "
                "--data.validation, or --data.holdout 0."
            )
        return f"{share:.0%} of its sentences are trained on" if share > NATURAL else ""

    def _overlap(self, source: Source) -> str:
        if self._only_evals:
            return ""
        if self.config.streaming:
            return overlap_note(source, 1, 1, "document") if source.is_trained_on else ""
        vocabulary, cache = self._encoders[source].vocabulary, self.config.cache
        keys = Survey(source, vocabulary, cache).keys
        shared = np.zeros(len(keys), bool)
        for survey in (Survey(each, vocabulary, cache) for each in self.train):
            shared |= np.isin(keys, survey.keys[survey.find(keys)])
        shared &= ~np.isin(keys, self.holdouts.keys)
        return overlap_note(source, int(shared.sum()), len(keys), "document")

    def _stream(self, held: dict[Source, tuple[Span, str]], seed: int | None) -> Stream:
        routes, keys = [], []
        self.holdouts.trained.bound = 0  # What a stream has trained on is not remembered.
        for index, source in enumerate(self.train):
            encoder = self._encoders[source]
            route = [Stop(index, source, encoder, shard) for shard in source.shards]
            key = partial(fingerprint, self._key(source), encoder.fingerprint)
            if not sum(map(len, stream_head.first_tokens(route, 2))):
                raise refuse_empty(source, Omissions())
            size = 0
            if self.holdouts.wanted:
                head = stream_head.find(route, self.holdouts, key)
                (route, span), size = stream_head.hold_out(route, head["cut"]), head["size"]
                held[source] = span, "held out: its start"
            if key(size) in self.holdouts.places and (_has_index(source) or stream_head.is_marked(route)):
                say_misread(source.label, " Those in its checkpoint's shuffle buffer stay as they were read.")
            routes.append(route)
            keys.append(key(size))
        copies = frozenset[bytes]().union(*(route[0].copies for route in routes))
        routes = [[stop._replace(copies=copies) for stop in route] for route in routes]
        identity = {"seq_len": self.config.seq_len, "sources": keys}
        return Stream(routes, self.config.seq_len, self.config.shuffle_buffer, seed, identity)


def _has_index(source: Source) -> bool:
    return any(isinstance(shard, FileShard) and shard.index for shard in source.shards)


def _divided(source: Source, split: Split) -> Iterator[tuple[Document, bool]]:
    return split.apply(source_documents(source, None, Omissions(source.config.skip_broken)))


def _held_texts(source: Source, split: Split) -> Iterator[str]:
    """A stream's held-out documents, whose later copies are known only as they come."""
    first = islice(_divided(source, split), len(split.scored))
    return (value for (value, _), _ in first if isinstance(value, str))


def _training_texts(source: Source, split: Split, held: set[str]) -> Iterator[str]:
    for (value, _), is_held in _divided(source, split):
        if not is_held and not (isinstance(value, str) and value in held):
            yield from blocks_of(value)
