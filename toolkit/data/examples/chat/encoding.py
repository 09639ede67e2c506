"""From a rendered conversation to tokens, in flat memory and no further than is needed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import tokenizers
from tokenizers import AddedToken

from toolkit.data.examples.chat.messages import Conversation, Message
from toolkit.data.examples.chat.template import any_of
from toolkit.data.examples.forms import Broken
from toolkit.data.vocabulary import Tokenizer, plain_backend

PART = 2**15  # Characters that are tokenized at once.
_MARGIN = 2**10  # How far a cut in the text may change tokens.
_LONGEST_PART = 2**22
_REASONING_TAGS = ("<think>", "</think>")


class Block(NamedTuple):
    ids: list[int]
    offsets: Sequence[Sequence[int]]
    """Each token's start and end in the text."""


class SpecialTokens:
    """Tells the special tokens that a template writes from those that a record spells."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._specials = {index: token for index, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._pattern = re.compile(any_of(token.content for token in self._specials.values()))

    def defused(self, conversation: Conversation) -> Conversation:
        """With the spellings overwritten, so that every special token in its rendering is the template's."""
        arguments = conversation.arguments
        documents = {"documents": self._overwritten(arguments["documents"])} if "documents" in arguments else {}
        messages = list(map(self._defused, conversation.messages))
        return Conversation(messages, self._overwritten(conversation.tools), arguments | documents)

    def _defused(self, message: Message) -> Message:
        def kept_or_overwritten(match: re.Match[str]) -> str:
            return match[0] if message.role == "assistant" and match[0] in _REASONING_TAGS else self._harmless(match)

        content = self._pattern.sub(kept_or_overwritten, message.content)
        reasoning, calls, other = self._overwritten([message.reasoning, list(message.calls), message.other])
        return replace(message, content=content, reasoning=reasoning, calls=tuple(calls), other=other)

    def _overwritten(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._overwritten(key): self._overwritten(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._overwritten(item) for item in value]
        return self._pattern.sub(self._harmless, value) if isinstance(value, str) else value

    def _harmless(self, spelling: re.Match[str]) -> str:
        """As long, and with the same brackets, which a template may escape."""
        crossed = re.sub(r"\w", "x", spelling[0])
        return "x" * len(crossed) if self._pattern.search(crossed) else crossed

    def ids(self, text: str, blank: str) -> list[int]:
        return [token for block in self.tokens(text, blank) for token in block.ids]

    def tokens(self, text: str, blank: str) -> Iterator[Block]:
        """In blocks, for a long text. Only the special tokens that `blank` has too are tokens."""
        if blank == text:
            yield from _blocks(self._backend, text)
            return
        backend, stand_ins, real_ids = self._literal
        pieces, done = [], 0
        for match in self._pattern.finditer(blank):
            pieces += [text[done : match.start()], stand_ins[match[0]]]
            done = match.end()
        for block in _blocks(backend, "".join([*pieces, text[done:]])):
            yield block._replace(ids=[real_ids.get(index, index) for index in block.ids])

    @cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        return plain_backend(self.tokenizer)

    @cached_property
    def _literal(self) -> tuple[tokenizers.Tokenizer, dict[str, str], dict[int, int]]:
        """A tokenizer that reads special tokens as text, and has for each a stand-in as long, of private characters."""
        backend = plain_backend(self.tokenizer)
        backend.encode_special_tokens = True
        stand_ins, added = {}, []
        for number, token in enumerate(self._specials.values()):
            stand_ins[token.content] = stand_in = chr(0xF0000 + number) * len(token.content)
            added.append(AddedToken(stand_in, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized))
        backend.add_tokens(added)
        own_ids = backend.get_vocab()
        real_ids = {own_ids[stand_ins[token.content]]: index for index, token in self._specials.items()}
        return backend, stand_ins, real_ids

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_backend", "_literal")}


def _blocks(backend: tokenizers.Tokenizer, text: str) -> Iterator[Block]:
    if len(text) <= PART:
        encoding = backend.encode(text, add_special_tokens=False)
        yield Block(encoding.ids, encoding.offsets)
        return
    for part in _in_parts(backend, text):
        yield Block(part[:, 0].tolist(), part[:, 1:].tolist())


def _in_parts(backend: tokenizers.Tokenizer, text: str) -> Iterator[np.ndarray]:
    """Rows of id, start and end. Parts overlap, and one takes over only where both have the same tokens."""

    def encoded(begin: int, end: int) -> np.ndarray:
        encoding = backend.encode(text[begin:end], add_special_tokens=False)
        return np.column_stack([encoding.ids, np.array(encoding.offsets).reshape(-1, 2) + begin]).astype(np.int64)

    begin, end, done = 0, PART, 0
    tokens = encoded(begin, end)
    while end < len(text):
        next_first, cut = np.searchsorted(tokens[:, 1], (end - 3 * _MARGIN, end - _MARGIN))
        if done < next_first < cut:
            next_begin = int(tokens[next_first, 1])
            following = encoded(next_begin, end + PART)
            seam = np.searchsorted(tokens[:, 1], end - 2 * _MARGIN)
            their_seam, their_cut = np.searchsorted(following[:, 1], (end - 2 * _MARGIN, end - _MARGIN))
            if seam < cut and np.array_equal(tokens[seam:cut], following[their_seam:their_cut]):
                yield tokens[done:cut].copy()
                tokens, begin, end, done = following, next_begin, end + PART, int(their_cut)
                continue
        if end - begin > _LONGEST_PART:
            raise Broken(
                f"it has over {_LONGEST_PART // 2**20} million characters that the tokenizer takes as one word."
            )
        end += end - begin
        tokens = encoded(begin, end)
    yield tokens[done:]
