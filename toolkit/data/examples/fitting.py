"""Encode texts to a length, without tokenizing far past what is kept."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

from transformers import BatchEncoding

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples.forms import (
    Broken,
    Limit,
    Notes,
    length_limit,
)
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError
from toolkit.loaded_info import tokenizer_info

MOST_TOKENS = 2**19
"""In one side of a row, where the model sets no lower limit."""
_SHORT = 2**15  # Characters. Up to here, tokenizing a text whole costs less than finding where to stop.
_MARGIN = 1024
_WIDEST = 2**20

Sliced = TypeVar("Sliced", str, list[int])


def checked_limit(tokenizer: Tokenizer, config: DataConfig, name: str) -> Limit:
    """The length that the setting `name` gives, once the model is known to take it."""
    limit = length_limit(tokenizer, config, name)
    most = tokenizer_info(tokenizer).position_limits.get(name)
    if most and limit.tokens > most:
        raise UsageError(f"--data.{name} {limit.tokens} is beyond the model's {most} positions. Lower it, or drop it.")
    return limit


def refuse_endless(length: int, limit: Limit, name: str) -> None:
    if min(length, limit.tokens) > MOST_TOKENS:
        raise Broken(f"it has more than {MOST_TOKENS:,} tokens. Cut such rows with --data.{name}.")


class _Part(NamedTuple):
    """An end of a text, with the same tokens there as the whole."""

    text: str
    tokens: int
    of_whole: float
    """The tokens of the whole text, if the rest is as dense."""


class Fitter:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._loaded = tokenizer

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A copy, since a tokenizer remembers how it was last asked to cut and pad, and would be exported so."""
        return copy.deepcopy(self._loaded)

    def encode(self, config: SourceConfig, **options: object) -> BatchEncoding:
        return self.tokenizer(split_special_tokens=not config.special_tokens, verbose=False, **options)

    def inputs(self, texts: Sequence[str], limit: Limit, config: SourceConfig, notes: Notes) -> BatchEncoding:
        """The tokenizer's own encoding of a text or a pair, cut to `limit` in its own way where it is longer."""
        if max(map(len, texts)) > _SHORT:
            texts = self._kept_ends(texts, min(limit.tokens, MOST_TOKENS) + 1, config)
        given = dict(zip(("text", "text_pair"), texts, strict=False))
        encoding = self.encode(config, **given)
        refuse_endless(len(encoding["input_ids"]), limit, "seq_len")
        if len(encoding["input_ids"]) <= limit.tokens:
            return encoding
        if limit.tokens <= self.tokenizer.num_special_tokens_to_add(pair=len(texts) > 1):
            raise UsageError(f"{limit.cause} leaves no room beside the tokenizer's special tokens. Raise it.")
        notes.notices.append(f"are cut at {limit.cause}")
        return self.encode(config, **given, truncation=True, max_length=limit.tokens)

    def target(self, text: str, limit: Limit, config: SourceConfig) -> BatchEncoding:
        """The encoding of a target, or of a start of it that is longer than `limit`."""
        if len(text) > _SHORT:
            text = self._part(text, min(limit.tokens, MOST_TOKENS) + 1, config, "right", "text_target").text
        encoding = self.encode(config, text_target=text, return_special_tokens_mask=True)
        refuse_endless(len(encoding["input_ids"]), limit, "target_len")
        return encoding

    def _kept_ends(self, texts: Sequence[str], tokens: int, config: SourceConfig) -> list[str]:
        side = self.tokenizer.truncation_side
        parts = [self._part(text, tokens, config, side) for text in texts]
        if len(parts) == 2:  # An odd token goes to the longer text, or else to the second. So must it to their parts.
            longer = 0 if parts[0].of_whole > parts[1].of_whole else 1
            other = parts[1 - longer].tokens
            if parts[longer].tokens <= other and tokens <= MOST_TOKENS:
                parts[longer] = self._part(texts[longer], other + 1, config, side)
        return [part.text for part in parts]

    def _part(self, text: str, tokens: int, config: SourceConfig, cut_side: str, role: str = "text") -> _Part:
        """Widens a window until its `tokens` ids at the kept end stay the same in one twice as wide."""

        def kept(values: Sliced, size: int) -> Sliced:
            return values[:size] if cut_side == "right" else values[-size:]

        def ids_of(part: str) -> list[int]:
            return self.encode(config, add_special_tokens=False, **{role: part})["input_ids"]

        size = 6 * ((tokens + _MARGIN) // 6)  # The two windows then differ in step with any grouping by 2 or 3.
        while 2 * size + 1 < len(text):
            if size > max(_WIDEST, 8 * tokens):
                raise Broken(f"its text is too long to tokenize whole, and {size:,} characters do not tell its tokens.")
            if len(first := ids_of(kept(text, size))) >= tokens:
                if tokens > MOST_TOKENS:  # It will be refused.
                    return _Part(kept(text, size), len(first), len(first) * len(text) / size)
                wider = kept(text, 2 * size + 1)
                if kept(ids := ids_of(wider), tokens) == kept(first, tokens):
                    return _Part(wider, len(ids), len(ids) * len(text) / len(wider))
            size *= 2
        count = len(ids_of(text))
        return _Part(text, count, count)
