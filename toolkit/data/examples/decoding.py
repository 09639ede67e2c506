"""Decode what an encoder-decoder wrote, and what it should have, in one way."""

from collections.abc import Collection, Iterable, Sequence

from toolkit.data.vocabulary import Tokenizer, special_ids


def decoded(tokenizer: Tokenizer, ids: Sequence[int], kept: Collection[int]) -> str:
    """Without special tokens, but for those `kept`."""
    if set(kept).isdisjoint(ids):
        return tokenizer.decode(ids, skip_special_tokens=True)
    skipped = special_ids(tokenizer) - set(kept)
    return tokenizer.decode([token for token in ids if token not in skipped])


class Written:
    """Knows the special tokens that are part of the targets' text, as T5's sentinels may be."""

    def __init__(self, tokenizer: Tokenizer, end: int) -> None:
        self._tokenizer, self._unknown = tokenizer, tokenizer.unk_token_id
        framing = {*tokenizer(text_target="")["input_ids"], end, tokenizer.pad_token_id, self._unknown}
        self._possible = special_ids(tokenizer) - framing
        self.kept: set[int] = set()

    def keep(self, target_ids: Iterable[int]) -> None:
        self.kept = self._possible.intersection(target_ids)

    def whole_text(self, ids: Sequence[int]) -> str:
        return decoded(self._tokenizer, ids, self._possible | {self._unknown}).strip()

    def reference(self, text: str, ids: Sequence[int]) -> str:
        """The text as it was given, unless it holds such a token: decoding may move the spaces around that."""
        return text if self.kept.isdisjoint(ids) or self._unknown in ids else self.whole_text(ids)
