"""What preparing data needs to know of a tokenizer."""

from typing import Literal, NamedTuple, TypeAlias

import tokenizers
from transformers import PreTrainedTokenizerBase

Tokenizer: TypeAlias = PreTrainedTokenizerBase


class Vocabulary(NamedTuple):
    """What it takes to read token ids."""

    size: int
    eos: int
    bos: int | None = None
    pad: int | None = None
    special: tuple[int, ...] = ()

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "Vocabulary":
        size = max(tokenizer.get_vocab().values()) + 1
        special = tuple(sorted(special_ids(tokenizer)))
        return cls(size, tokenizer.eos_token_id, tokenizer.bos_token_id, tokenizer.pad_token_id, special)

    @property
    def dtype(self) -> Literal["uint16", "uint32"]:
        """The smaller type that holds every id."""
        return "uint16" if self.size <= 2**16 else "uint32"


def special_ids(tokenizer: Tokenizer) -> set[int]:
    added = {index for index, token in tokenizer.added_tokens_decoder.items() if token.special}
    return added | set(tokenizer.all_special_ids)


def plain_backend(tokenizer: Tokenizer) -> tokenizers.Tokenizer:
    """A copy of a fast tokenizer's backend that neither cuts nor pads, whatever the tokenizer was last asked to do."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    backend.no_truncation()
    backend.no_padding()
    return backend
