"""Make any tokenizer that can mark a document's end into one of transformers' with an EOS."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import tokenizers
import transformers

from toolkit.data.vocabulary import Tokenizer, special_ids
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loaded_info import tokenizer_info

_USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[eos]", "<|eos|>", "[sep]", "<sep>")
_ENDS = ("eos_token_id", "eos_id", "eot_token", "sep_token_id")
_SIZES = ("vocab_size", "n_vocab", "get_vocab_size", "__len__")
_PROBES = ("The 12 cats' toys,\tsold.\n\n", "  ÉtÉ  été ", "中文 🙂", "a", " a", "A", "0")
_one_at_a_time = threading.Lock()  # A corpus is tokenized on several threads, which a user's class need not expect.


def as_tokenizer(tokenizer: Any, end: int | str | None = None) -> Tokenizer:
    """A transformers tokenizer whose EOS ends a document: from one that has no EOS, a `tokenizers.Tokenizer`, or any
    object with `encode` and a `vocab_size`. `end` names that token, or its id, where the tokenizer does not.

    One of transformers' is changed in place, so that the model, samples and the export agree with the data.
    """
    if isinstance(tokenizer, OwnTokenizer) and end is not None:
        tokenizer = tokenizer.own
    if isinstance(tokenizer, tokenizers.Tokenizer | tokenizers.implementations.BaseTokenizer):
        backend = tokenizers.Tokenizer.from_str(tokenizer.to_str())
        backend.no_truncation()
        backend.no_padding()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    elif not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        return OwnTokenizer(tokenizer, end)
    if end is not None or tokenizer.eos_token_id is None:
        tokenizer.eos_token = _token(tokenizer, _likely_end(tokenizer) if end is None else end)
        tokenizer_info(tokenizer).end_is_chosen = True
    return tokenizer


def as_transformers(tokenizer: Any) -> Tokenizer:
    """For what needs no EOS: one of transformers' is left as it is, and any other is taken as a corpus takes it."""
    return tokenizer if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) else as_tokenizer(tokenizer)


def _token(tokenizer: Tokenizer, end: int | str) -> str:
    for token, index in tokenizer.get_vocab().items():
        if end in (token, index):
            return token
    raise UsageError(f"The tokenizer has no token {end!r} to end documents with. Add it as a special token first.")


def _likely_end(tokenizer: Tokenizer) -> int:
    """Only a special token will do, since text could spell any other."""
    special, text = special_ids(tokenizer), "a"
    bare, dressed = (tokenizer(text, add_special_tokens=adds)["input_ids"] for adds in (False, True))
    appended = dressed[-1] if bare and dressed[-1] != bare[-1] else None
    spelt = {str(tokenizer.convert_ids_to_tokens(index)).lower(): index for index in sorted(special)}
    candidates = [
        tokenizer.sep_token_id,
        appended,
        *map(spelt.get, _USUAL_ENDS),
        tokenizer_info(tokenizer).model_eos_id,
    ]
    for index in candidates:
        if index in special and index not in (None, tokenizer.unk_token_id):
            return index
    raise UsageError(
        "The tokenizer has no end-of-text token or separator to end documents with. Name one of its special tokens "
        "with --model.overrides.eos_token_id, or in Python with as_tokenizer(tokenizer, end=TOKEN). If it has none, "
        'call its add_special_tokens({"eos_token": "<|endoftext|>"}) and save it.'
    )


def _number(owner: object, names: tuple[str, ...]) -> int | None:
    """From the first of these attributes or methods that gives one. SentencePiece says -1 for none."""
    for name in names:
        value = getattr(owner, name, None)
        value = value() if callable(value) else value
        if isinstance(value, int | np.integer) and value >= 0:
            return int(value)
    return None


class OwnTokenizer(transformers.PreTrainedTokenizer):
    """Around an object of any other library, or the user's own. Its tokens are spelt as their ids."""

    model_input_names = ["input_ids"]

    def __init__(self, own: Any, end: int | str | None) -> None:
        self.own, self.kind = own, type(own).__name__
        if isinstance(own, str) or not callable(getattr(own, "encode", None)):
            raise UsageError(
                f"A tokenizer needs encode(text), which gives ids, and this is a {self.kind}. For a name or a folder, "
                "use load_tokenizer(ModelConfig(tokenizer=NAME))."
            )
        size, end = _number(own, _SIZES), _number(own, _ENDS) if end is None else end
        if not size:
            raise UsageError(f"{self.kind} does not tell how many tokens it has. Give it a vocab_size.")
        if not isinstance(end, int):
            raise UsageError(
                f"{self.kind} names no token to end documents with. Give it an eos_token_id, or pass that id: "
                "as_tokenizer(tokenizer, end=ID)."
            )
        if not 0 <= end < size:
            raise UsageError(
                f"The end token's id, {end}, is not among the {size:,} of {self.kind}. Raise its vocab_size."
            )
        self._size, self._end = size, end
        self._opening: list[int] = []
        with suppress(ValueError, IndexError):  # It may refuse an empty text.
            frame = self._encode("")
            self._opening = frame[:-1] if frame[-1:] == [end] else frame
        super().__init__(eos_token=f"<{end}>", split_special_tokens=True)

    def _encode(self, text: str) -> list[int]:
        encode: Callable[[str], Any] = getattr(
            self.own, "encode_ordinary", self.own.encode
        )  # tiktoken's, for any text.
        try:
            with _one_at_a_time:
                found = encode(text)
        except (TypeError, KeyError) as error:
            raise UsageError(
                f"{self.kind}.encode({text[:40]!r}) fails with {error!r}. It must take any text."
            ) from None
        ids = np.asarray(getattr(found, "ids", found))
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise UsageError(f"{self.kind}.encode must give a list of ids, and gave {str(found)[:60]}.")
        if ids.size and not 0 <= ids.min() <= ids.max() < self._size:
            raise UsageError(
                f"{self.kind}.encode gave ids from {ids.min()} to {ids.max()}, and it has {self._size:,} tokens. "
                "Correct its vocab_size."
            )
        return ids.tolist()

    def bare_ids(self, text: str) -> list[int]:
        """Without the tokens that it puts around every text."""
        ids = self._encode(text)
        if ids[: len(self._opening)] == self._opening:
            ids = ids[len(self._opening) :]
        return ids[:-1] if ids[-1:] == [self._end] else ids

    def behaviour(self) -> str:
        """A digest of what it does, which stays when its code is tidied."""

        def outcome(method: Callable[[Any], Any], argument: object) -> str | None:
            with suppress(Exception):  # It may have no decode, unused ids, or a small alphabet.
                return str(method(argument))
            return None

        pieces = [outcome(lambda ids: self.own.decode(ids), [index]) for index in range(self._size)]
        probes = [*_PROBES, "".join(filter(None, pieces[:: 1 + self._size // 4096]))]
        return fingerprint(pieces, [outcome(self._encode, text) for text in probes])

    # What transformers asks of a subclass

    @property
    def vocab_size(self) -> int:
        return self._size

    def get_vocab(self) -> dict[str, int]:
        return {f"<{index}>": index for index in range(self._size)}

    def _tokenize(self, text: str, **options: Any) -> list[str]:
        return [f"<{index}>" for index in self.bare_ids(text)]

    def _convert_token_to_id(self, token: str) -> int:
        return int(token[1:-1])

    def _convert_id_to_token(self, index: int) -> str:
        return f"<{index}>"

    def build_inputs_with_special_tokens(self, token_ids_0: list[int], token_ids_1: Any = None) -> list[int]:
        return [*self._opening, *token_ids_0, *(token_ids_1 or ())]

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, *_: Any, **__: Any) -> str:
        """The end token is kept from its `decode`, which may not know it."""
        documents: list[list[int]] = [[]]
        for index in np.atleast_1d(token_ids).tolist():
            if index == self._end:
                documents.append([])
            else:
                documents[-1].append(index)
        decode = getattr(self.own, "decode", lambda ids: "".join(f"<{index}>" for index in ids))
        return ("" if skip_special_tokens else "<end>").join(decode(ids) if ids else "" for ids in documents)
