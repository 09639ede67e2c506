"""Documents to pretrain on: found, tokenized, held out and cut into rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from toolkit.console import log
from toolkit.data.cache import Tokens, content_key, reading_settings, tokenized
from toolkit.data.config import DataConfig
from toolkit.data.demo import python_text
from toolkit.data.documents import Encoder, contents, text_schema
from toolkit.data.mixture import Mixture
from toolkit.data.prepared import HOLDOUT, Prepared, find_sources, set_name
from toolkit.data.previews import show_row
from toolkit.data.records import Omissions
from toolkit.data.rows import PackedRows, Span, WindowRows, collate_rows
from toolkit.data.sources import Source, reading
from toolkit.data.stream import Stop, Stream, marked, read_chunks, unmarked
from toolkit.errors import UsageError
from toolkit.files import fingerprint

HOLDOUT_CAP = 1_000_000
STREAM_HEAD = 2_000_000  # A stream's size is unknown, so its holdout is a fraction of this many first tokens.


class Corpus:
    """The documents that a DataConfig points at. With no data at all, it is text that comes with Python."""

    def __init__(self, config: DataConfig, *, eval_only: bool = False) -> None:
        only_evals = eval_only and (config.validation is not None or config.test is not None)
        if config.train is None and not only_evals:
            config = replace(config, train=python_text())
        self.config, self._only_evals = config, only_evals
        self.train, self.evals = find_sources(config)

    def fingerprint(self) -> str:
        return fingerprint([self._key(source) for source in self.train])

    def _key(self, source: Source) -> str:
        if not source.streaming:
            return content_key(source, self.config.cache)
        with reading(source.shards[0], source.config):
            ends = source.shards[0].glance(), source.shards[-1].glance()
        return fingerprint(ends, [shard.size for shard in source.shards], reading_settings(source.config))

    def texts(self, limit: int) -> Iterator[str]:
        """About `limit` characters to train a tokenizer on: an equal part from the start of each training source."""
        for source in self.train:
            room = limit // len(self.train)
            for text in self._texts(source):
                yield text
                if (room := room - len(text)) <= 0:
                    log.info(
                        "The tokenizer learns from the first %d MB of %s.", limit // len(self.train) >> 20, source.label
                    )
                    break

    def _texts(self, source: Source) -> Iterator[str]:
        omitted = Omissions(source.config.skip_broken)
        for shard in source.shards:
            with reading(shard, source.config):
                for value, where in contents(
                    shard.records(text_schema(source.config), source.config, omitted), omitted
                ):
                    for block in value if isinstance(value, Iterator) else [value]:
                        if not isinstance(block, str):
                            raise UsageError(f"{where} holds token ids. Give the --model.tokenizer that made them.")
                        yield block

    def prepare(self, tokenizer: Any, seed: int = 0, shuffle: bool = True) -> Prepared:
        """Rows for `Trainer`. A stream takes its order from `seed` and `shuffle`."""
        config = self.config
        sources = self.evals + ([] if self._only_evals else self.train)
        encoders = {literal: Encoder(tokenizer, literal) for literal in {s.config.special_tokens for s in sources}}
        self._encoders = {source: encoders[source.config.special_tokens] for source in sources}
        train: Any = None
        held: dict[Source, Span] = {}
        if not self._only_evals:
            train = self._stream(held, seed if shuffle else None) if config.streaming else self._mixture(held)
        spans = {"validation" if len(self.train) == 1 else source.name: span for source, span in held.items()}
        spans |= {set_name(source): self._span(source) for source in self.evals}
        evals = {name: WindowRows(span, config.seq_len) for name, span in spans.items()}
        return Prepared(
            train, evals, [source.name for source in self.train], collate_rows, partial(show_row, tokenizer)
        )

    def _span(self, source: Source) -> Span:
        tokens: Tokens = tokenized(source, self._encoders[source], self.config.cache)
        if lost := tokens.omitted.describe():
            log.warning("%s: skipped %s.", source.label, lost)
        return Span(tokens, 0, tokens.meta["tokens"])

    def _held_out(self, source: Source, tokens: int) -> int:
        fraction = self.config.holdout
        if self.config.validation is not None or fraction == 0:
            return 0
        held = max(2, round(tokens * fraction) if fraction else min(round(tokens * HOLDOUT), HOLDOUT_CAP))
        if tokens - held < 2:
            raise UsageError(
                f"{source.flag}: {source.label} has {tokens} tokens, too few to hold a part out. Give more text, "
                "or --data.validation, or --data.holdout 0."
            )
        return held

    def _mixture(self, held: dict[Source, Span]) -> Mixture:
        parts, identity = {}, {}
        for source in self.train:
            span = self._span(source)
            if size := self._held_out(source, span.end):
                span, held[source] = span.split(size)
            parts[source.name] = PackedRows(span, self.config.seq_len)
            identity[source.name] = f"{span.end:,} tokens, {span.tokens.meta['digest']}"
        weights = [source.config.weights for source in self.train if source.config.weights]
        labels = [source.label for source in self.train]
        return Mixture(parts, weights, {"seq_len": self.config.seq_len, "sources": list(identity.values())}, labels)

    def _stream(self, held: dict[Source, Span], seed: int | None) -> Stream:
        routes, keys = [], []
        for index, source in enumerate(self.train):
            route = [Stop(index, source, self._encoders[source], shard, 0) for shard in source.shards]
            heads = _heads(route, STREAM_HEAD if self.config.validation is None and self.config.holdout != 0 else 2)
            if not (total := sum(map(len, heads))):
                raise UsageError(f"{source.flag}: {source.label} is empty: it holds no text. Check the file.")
            if size := self._held_out(source, total):
                ids, starts = unmarked(np.concatenate(heads))
                near = starts[(starts >= max(2, size // 2)) & (starts <= size * 3 // 2)]
                cut = int(near[np.abs(near - size).argmin()]) if len(near) else size
                held[source] = Span(SimpleNamespace(ids=ids[: cut + 1], starts=starts), 0, cut + (not len(near)))
                for number, head in enumerate(heads):
                    route[number], cut = route[number]._replace(held_out=min(cut, len(head))), max(0, cut - len(head))
            routes.append(route)
            keys.append(fingerprint(self._key(source), self._encoders[source].fingerprint, size))
        identity = {"seq_len": self.config.seq_len, "sources": keys}
        return Stream(routes, self.config.seq_len, self.config.shuffle_buffer, seed, identity)


def _heads(route: list[Stop], limit: int) -> list[np.ndarray]:
    """The marked tokens of the first shards, up to `limit` in all."""
    heads = []
    for stop in route:
        chunks = [np.empty(0, np.int32)]
        for chunk in read_chunks(stop, quiet=True):
            chunks.append(marked(chunk)[:limit])
            if not (limit := limit - len(chunks[-1])):
                break
        heads.append(np.concatenate(chunks))
        if not limit:
            break
    return heads
