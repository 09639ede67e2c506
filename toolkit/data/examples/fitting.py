"""Encode texts to a length, without tokenizing far past what is kept."""

import copy
from collections.abc import Sequence
from functools import cached_property
from typing import TypeVar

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
            text = self._part(text, min(limit.tokens, MOST_TOKENS) + 1, config, "right", "text_target")
        encoding = self.encode(config, text_target=text, return_special_tokens_mask=True)
        refuse_endless(len(encoding["input_ids"]), limit, "target_len")
        return encoding

    def _kept_ends(self, texts: Sequence[str], tokens: int, config: SourceConfig) -> list[str]:
        """Of a pair, an odd token goes to the text with more tokens. So that one must also give the larger part.

        Where both are too long to count their tokens, it goes to the one with more characters.
        """
        side, parts = self.tokenizer.truncation_side, list(texts)
        longer = 0 if len(texts[0]) > len(texts[-1]) else len(texts) - 1
        if len(texts) == 2:
            shorter = 1 - longer
            if len(texts[shorter]) > _WIDEST:
                parts[shorter] = self._part(texts[shorter], tokens, config, side)
            tokens = max(tokens, len(self._ids(parts[shorter], config)) + 1)
        parts[longer] = self._part(texts[longer], tokens, config, side)
        return parts

    def _ids(self, text: str, config: SourceConfig, role: str = "text") -> list[int]:
        return self.encode(config, add_special_tokens=False, **{role: text})["input_ids"]

    def _part(self, text: str, tokens: int, config: SourceConfig, cut_side: str, role: str = "text") -> str:
        """An end of a text with the same `tokens` ids there as the whole: they stay in a window twice as wide."""

        def kept(values: Sliced, size: int) -> Sliced:
            return values[:size] if cut_side == "right" else values[-size:]

        size = 6 * ((tokens + _MARGIN) // 6)  # The two windows then differ in step with any grouping by 2 or 3.
        while 2 * size + 1 < len(text):
            if size > max(_WIDEST, 8 * tokens):
                raise Broken(f"its text is too long to tokenize whole, and {size:,} characters do not tell its tokens.")
            window, wider = kept(text, size), kept(text, 2 * size + 1)
            if len(ids := self._ids(window, config, role)) >= tokens:
                if tokens > MOST_TOKENS:  # So many are never all kept.
                    return window
                if kept(self._ids(wider, config, role), tokens) == kept(ids, tokens):
                    return wider
            size *= 2
        return text
