"""Documents to pretrain on: found, held out, tokenized and cut into rows."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from toolkit.access import Access
from toolkit.console import log
from toolkit.data.any_tokenizer import as_tokenizer
from toolkit.data.cache import content_key, reading_settings
from toolkit.data.config import DataConfig
from toolkit.data.holdout import NATURAL, Choice, Head, Holdouts, say_misread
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
from toolkit.data.readers.sources import Source, reading
from toolkit.data.rows import collate_rows
from toolkit.data.text import stream_head
from toolkit.data.text.by_place import Placed, as_misread, placed
from toolkit.data.text.demo import python_text
from toolkit.data.text.documents import Document, blocks_of
from toolkit.data.text.encoder import Encoder
from toolkit.data.text.packing import PackedRows, Span, WindowRows
from toolkit.data.text.shard_marks import DECISION, ShardMarks
from toolkit.data.text.stream import ShardReader, Stream
from toolkit.data.text.survey import Split, Survey, refuse_empty, source_documents
from toolkit.data.text.tokens import Tokens, tokenized
from toolkit.data.vocabulary import Tokenizer, Vocabulary
from toolkit.errors import UsageError, some
from toolkit.experiment.stored import decision
from toolkit.files import fingerprint
from toolkit.settings import derive

MOSTLY = 0.5  # Of a default holdout's sentences, the share in training beyond which it is refused.
TEXT_ROW = 512  # Tokens in a row, for a config whose default length is meant for examples.


class _Start(NamedTuple):
    """What reading the start of a stream's source has shown."""

    key: str
    held: stream_head.Held | None
    heads: list[Head]
    choices: list[Choice]
    """Both as the holdouts have them afterwards."""
    unread: set[str]


class Corpus:
    """The documents that a DataConfig points at. With no data at all, it is text that comes with Python.

    `demo=False` leaves that text out of a launch that only evaluates.
    """

    def __init__(self, config: DataConfig, *, eval_only: bool = False, demo: bool = True) -> None:
        check_text(config, eval_only)
        if not config.seq_len:
            derive(config, "seq_len", TEXT_ROW)
        has_evals = config.validation is not None or config.test is not None
        self._only_evals = eval_only and (has_evals or not (config.given or demo))
        if config.train is None and not self._only_evals:
            config = replace(config, train=python_text())
        self.config, self._eval_only = config, eval_only
        self.train, self.evals = find_sources(config)
        self.holdouts = Holdouts(config, decision("holdout"))
        self.access = Access.to_all(source.access for source in self.train)
        self.tokenizer: dict[str, Any] | None = None
        """The one that was learnt from this corpus, as the run stores it."""
        self._chosen: set[Source] = set()
        """The sources whose held-out part no earlier launch chose."""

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
        question = ["split", self.holdouts.fraction]
        return {
            each: each.read_once(question, partial(stream_head.text_split, each, self.holdouts)) for each in self.train
        }

    def _key(self, source: Source) -> str:
        if not source.streaming:
            return content_key(source, self.config.cache)
        with reading(source.shards[0], source.config):
            ends = source.read_once("ends", lambda: (source.shards[0].glance(), source.shards[-1].glance()))
        return fingerprint(ends, [shard.size for shard in source.shards], reading_settings(source.config))

    # Rows

    def prepare(self, tokenizer: Any, seed: int = 0, shuffle: bool = True) -> Prepared:
        """Rows for `Trainer`, from any tokenizer that `as_tokenizer` takes. A stream takes its order from `seed` and
        `shuffle`."""
        names_its_end = getattr(tokenizer, "eos_token_id", None) is not None
        tokenizer = as_tokenizer(tokenizer)
        if not names_its_end:
            log.info(
                "Each document ends with %s (id %d).", tokenizer.decode(tokenizer.eos_token_id), tokenizer.eos_token_id
            )
        training = [] if self._only_evals else self.train
        kinds = {source.config.special_tokens for source in (*training, *self.evals)}
        by_kind = {special_tokens: Encoder(tokenizer, special_tokens) for special_tokens in kinds}
        encoders = {source: by_kind[source.config.special_tokens] for source in (*training, *self.evals)}
        origin = Origin(self.holdouts, self.access, self.config.cache, self.tokenizer, partial(self._again, tokenizer))

        train: Stream | Mixture | None = None
        evals: dict[str, WindowRows] = {}
        by_place: dict[Source, Placed] = {}
        if training and self.config.streaming:
            train, evals = self._stream(encoders, origin, seed if shuffle else None)
        elif training:
            by_place = self._not_divided_by_content(encoders)
            train, evals = self._mixture(encoders, origin, by_place)
        if self._eval_only and evals:
            say_only_held_is_scored()
        for source in self.evals:
            tokens = self._tokens(source, encoders[source], Split())
            overlap = self._overlap(source, encoders[source].vocabulary) or self._repeats(tokens)
            evals[set_name(source)] = self._rows(source, tokens.span(), overlap, unread_note(tokens.omitted.unread))

        names = [source.name for source in self.train]
        prepared = Prepared(train, evals, names, collate_rows, partial(show_row, tokenizer))
        if any(each.misread for each in by_place.values()):
            origin.misread = partial(as_misread, prepared, self.train, by_place, self.config.seq_len)
        return prepared

    def _again(self, tokenizer: Tokenizer, holdouts: dict[str, Any]) -> Prepared:
        other = copy.copy(self)
        other.holdouts, other._chosen = Holdouts(self.config, holdouts), set()
        return other.prepare(tokenizer)

    def _rows(self, source: Source, span: Span, *notes: str) -> WindowRows:
        return WindowRows(span, self.config.seq_len, "; ".join(filter(None, notes)), source.access)

    def _tokens(self, source: Source, encoder: Encoder, split: Split) -> Tokens:
        tokens = tokenized(source, encoder, self.config.cache, split)
        tokens.omitted.report(source.label)
        return tokens

    def _splits(self, sources: list[Source], vocabulary: Vocabulary | None) -> dict[Survey, Split]:
        """A source that still has some of what was held out keeps that. Any other gives its end."""
        surveys = [Survey(source, vocabulary, self.config.cache) for source in sources]
        earlier = [survey for survey in surveys if survey.split(self.holdouts).scored]
        for survey in [survey for survey in surveys if survey not in earlier]:
            survey.hold_out_end(self.holdouts, earlier)
            self._chosen.add(survey.source)
        return {survey: survey.split(self.holdouts) for survey in surveys}

    def _not_divided_by_content(self, encoders: dict[Source, Encoder]) -> dict[Source, Placed]:
        """The sources that are trained on whole, or that a stored run divides at a token."""
        holdouts, found = self.holdouts, {}
        if holdouts.places or not holdouts.wanted:
            for source in self.train:
                tokens = self._tokens(source, encoders[source], Split())
                whole = placed(source, tokens, encoders[source], holdouts, self.config)
                if not holdouts.wanted or whole.cut < whole.tokens.size:
                    found[source] = whole
        return found

    def _mixture(
        self, encoders: dict[Source, Encoder], origin: Origin, by_place: dict[Source, Placed]
    ) -> tuple[Mixture, dict[str, WindowRows]]:
        """The training rows, and the held-out sets."""
        holdouts, seq_len = self.holdouts, self.config.seq_len
        others = [source for source in self.train if source not in by_place]
        trained, notes = dict(by_place), {}
        for survey, split in self._splits(others, encoders[self.train[0]].vocabulary).items():
            tokens = self._tokens(survey.source, encoders[survey.source], split)
            trained[survey.source] = Placed(tokens, tokens.size)
            notes[survey.source] = f"held out: {survey.describe(split)}".rstrip(": ")
            if survey.source in self._chosen:
                samples = tokens.held().sample("records"), tokens.held().sample("passages"), tokens.sample("passages")
                holdouts.choices.append(Choice(survey.source.label, *(sample.keys for sample in samples)))

        parts, identities = {}, []
        for source in self.train:
            tokens, cut, misread = trained[source]
            for sample in (tokens.sample("records"), tokens.sample("passages")):
                holdouts.trained.add(sample.keys, sample.bound)
            parts[source] = PackedRows(Span(tokens, 0, cut), seq_len, tokens.digest, unread_note(tokens.omitted.unread))
            identities.append({"size": cut, "digest": holdouts.known_as(tokens.digest) if misread else tokens.digest})

        evals = {}
        for source, (tokens, cut, _) in trained.items():
            name = held_name(source, self.train)
            if source in notes:
                repeats = self._repeats(tokens.held(), refuse=source in self._chosen)
                evals[name] = self._rows(source, tokens.held().span(), notes[source], repeats)
            elif cut < tokens.size:
                evals[name] = self._rows(source, tokens.span().split(cut)[1], "held out")
        return Mixture(parts, {"seq_len": seq_len, "sources": identities}, origin), evals

    def _repeats(self, scored: Tokens, refuse: bool = False) -> str:
        """For the summary, how much of a set's text is trained on, where that is more than usual."""
        keys = scored.sample("passages").keys
        if not len(keys):
            keys = scored.sample("records").keys
        share = max(known.share_of(keys) for known in (self.holdouts.trained, self.holdouts.before))
        if refuse and share > MOSTLY:
            raise UsageError(
                f"The text repeats itself: {share:.0%} of the sentences that would be held out are trained on too. "
                "Tell its documents apart with --data.documents, so that their copies are found; or give "
                "--data.validation, or --data.holdout 0."
            )
        return f"{share:.0%} of its sentences are trained on" if share > NATURAL else ""

    def _overlap(self, source: Source, vocabulary: Vocabulary) -> str:
        if self._only_evals:
            return ""
        if self.config.streaming:
            return overlap_note(source, 1, 1, "document") if source.is_trained_on else ""
        keys = Survey(source, vocabulary, self.config.cache).keys[:]
        shared = np.zeros(len(keys), bool)
        for trained in self.train:
            survey = Survey(trained, vocabulary, self.config.cache)
            found = [survey.keys.item(number) for number in survey.find(keys).tolist()]
            shared |= np.isin(keys, np.array(found, np.uint64))
        shared &= ~np.isin(keys, self.holdouts.keys)
        return overlap_note(source, int(shared.sum()), len(keys), "document")

    def _stream(
        self, encoders: dict[Source, Encoder], origin: Origin, seed: int | None
    ) -> tuple[Stream, dict[str, WindowRows]]:
        """The training rows, and the held-out sets."""
        config, keys, evals = self.config, [], {}
        by_source: dict[Source, list[ShardReader]] = {}
        holdouts = self.holdouts
        holdouts.trained.bound = 0  # What a stream has trained on is not remembered.
        for index, source in enumerate(self.train):
            by_source[source] = [ShardReader(index, source, encoders[source], shard) for shard in source.shards]
        holding_out = self._streams_that_hold_out(by_source)
        for source, readers in by_source.items():
            key = partial(fingerprint, self._key(source), encoders[source].fingerprint)
            question = [key(), source in holding_out, holdouts.fraction, holdouts.heads, holdouts.places]
            start = source.read_once(question, partial(self._read_start, readers, key, source in holding_out))
            holdouts.heads, holdouts.choices, source.unread = start.heads, start.choices, start.unread
            if start.held:
                readers = start.held.taken_from(readers)
                holdouts.head_keys = np.union1d(holdouts.head_keys, start.held.keys)
                evals[held_name(source, self.train)] = self._rows(source, start.held.span, "held out: its start")
            by_source[source] = readers
            keys.append(start.key)
        copies = frozenset(holdouts.head_keys.tolist() if holdouts.wanted else ())
        for source, readers in by_source.items():
            by_source[source] = [reader._replace(copies=copies) for reader in readers]
        identity = {"seq_len": config.seq_len, "sources": keys}
        origin.shards = ShardMarks(self.train, config.cache, decision(DECISION))
        return Stream(by_source, config.seq_len, config.shuffle_buffer, seed, identity, origin), evals

    def _streams_that_hold_out(self, by_source: dict[Source, list[ShardReader]]) -> list[Source]:
        """Nothing tells whether a run has trained on the start of a stream that joins it, so that is not scored."""
        holdouts = self.holdouts
        if not holdouts.wanted:
            return []
        own = []
        for source, readers in by_source.items() if holdouts.heads and len(by_source) > 1 else ():
            question = ["stored start", readers[0].encoder.fingerprint, holdouts.heads]
            if source.read_once(question, partial(stream_head.stored, readers, holdouts.heads)):
                own.append(source)
        if own and (new := [source.label for source in by_source if source not in own]):
            log.info("Nothing is held out of %s, which joined the run after its start.", some(new))
        return own or self.train

    def _read_start(self, readers: list[ShardReader], key: Callable[[int], str], holds_out: bool) -> _Start:
        source, holdouts = readers[0].source, self.holdouts
        if not sum(map(len, stream_head.first_tokens(readers, 2))):
            raise refuse_empty(source, Omissions())
        size, held = 0, None
        if holds_out:
            head = stream_head.find(readers, holdouts, key)
            size, held = head["size"], stream_head.hold_out(readers, head["cut"])
        if key(size) in holdouts.places and (source.has_index or stream_head.is_marked(readers)):
            say_misread(source.label, " Those in its checkpoint's shuffle buffer stay as they were read.")
        return _Start(key(size), held, holdouts.heads, holdouts.choices, source.unread)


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
