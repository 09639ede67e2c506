"""The next token's logits, for a batch of sequences that grow by a token at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.console import log
from toolkit.data.rows import answer_row, collate_rows
from toolkit.devices import compute_dtype, send
from toolkit.models.inputs import own_input_names
from toolkit.models.lm.checks import unchecked_decoder
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.plain import PlainDecoder, is_plain, name_of
from toolkit.models.lm.probes import MODEL_ERRORS, probe_ids, relative_error, tolerance_for
from toolkit.models.lm.rotary import switching_length


class Continuation(Protocol):
    def next_logits(self) -> Tensor:
        """(sequences, vocabulary), from exactly one call of the model."""

    def extend(self, kept: list[int], tokens: list[int]) -> None:
        """Go on with the sequences at `kept`, each with one more token."""


Start = Callable[[list[list[int]]], Continuation]
"""Begins with some prompts."""

_cache_is_exact: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def choose_continuation(model: nn.Module) -> Start:
    """With a key-value cache, where that gives the model's own logits. It may call the model."""
    uncached, is_news = partial(_Uncached, model, unchecked_decoder(model)), model not in _cache_is_exact
    if is_plain(model):
        return uncached
    if has_exact_cache(model):
        return partial(_Cached, model)
    if is_news:
        log.info("%s samples without a key-value cache, which is slower: no exact one was found.", name_of(model))
    return uncached


def has_exact_cache(model: nn.Module) -> bool:
    """Whether a transformers model gives its own logits from a cache, for prompts padded on the left."""
    if model not in _cache_is_exact:
        _cache_is_exact[model] = _try_cache(model, partial(_Uncached, model, unchecked_decoder(model)))
    return _cache_is_exact[model]


class _Uncached:
    """Runs each whole sequence again."""

    def __init__(self, model: nn.Module, decoder: Decoder | PlainDecoder, prompts: list[list[int]]) -> None:
        self.model, self.decoder, self.sequences = model, decoder, prompts

    def next_logits(self) -> Tensor:
        batch = collate_rows([answer_row(ids, [0]) for ids in self.sequences])  # Only its last position has a target.
        logits, _ = self.decoder(self.model, batch, batch["targets"] == 0)
        return logits.states

    def extend(self, kept: list[int], tokens: list[int]) -> None:
        self.sequences = [[*self.sequences[index], token] for index, token in zip(kept, tokens, strict=True)]


class _Cached:
    """Pads on the left, and runs a prompt once however many sequences start from it."""

    def __init__(self, model: Any, prompts: list[list[int]]) -> None:
        self.model, self.device = model, model.get_input_embeddings().weight.device
        self.options = {"logits_to_keep": 1} if "logits_to_keep" in own_input_names(model) else {}
        distinct = {ids: index for index, ids in enumerate(dict.fromkeys(map(tuple, prompts)))}
        width = max(map(len, distinct))
        self.ids = self._tensor([[0] * (width - len(ids)) + list(ids) for ids in distinct])
        self.mask = self._tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in distinct])
        self.rows = [distinct[tuple(ids)] for ids in prompts]
        """Each sequence's row in the cache."""
        self.cache: Any = None
        self.cache_name = _cache_name(model)

    def next_logits(self) -> Tensor:
        positions = (self.mask.cumsum(dim=1) - 1).clamp(min=0)[:, -self.ids.shape[1] :]
        inputs = {"input_ids": self.ids, "attention_mask": self.mask, "position_ids": positions}
        output = self.model(**inputs, **{self.cache_name: self.cache}, use_cache=True, **self.options)
        self.cache = getattr(output, self.cache_name)
        return output.logits[:, -1][self._tensor(self.rows)]

    def extend(self, kept: list[int], tokens: list[int]) -> None:
        rows = [self.rows[index] for index in kept]
        if rows != list(range(len(self.mask))):
            self.cache.reorder_cache(self._tensor(rows))
            self.mask = self.mask[self._tensor(rows)]
        self.rows = list(range(len(rows)))
        self.ids, self.mask = self._tensor(tokens)[:, None], F.pad(self.mask, (0, 1), value=1)

    def _tensor(self, values: list[Any]) -> Tensor:
        return send(torch.tensor(values), self.device)


def _cache_name(model: nn.Module) -> str:
    return "cache" if "cache" in own_input_names(model) else "past_key_values"  # It was renamed.


def decoder_start(model: Any) -> list[int]:
    """What an encoder-decoder's answer follows: the token that it starts from, and any that is forced after that."""
    generation = model.generation_config
    starts = (generation.decoder_start_token_id, getattr(model.config, "decoder_start_token_id", None))
    start = next((token for token in starts if token is not None), generation.bos_token_id)
    return [start] if generation.forced_bos_token_id is None else [start, generation.forced_bos_token_id]


class Decoding:
    """An encoder-decoder's. Making it calls the encoder, and each `next_logits` the decoder."""

    def __init__(self, model: Any, start: list[int], prompts: list[list[int]]) -> None:
        self.model, self.device, width = model, model.get_input_embeddings().weight.device, max(map(len, prompts))
        pad = model.generation_config.pad_token_id or 0
        ids = self._tensor([ids + [pad] * (width - len(ids)) for ids in prompts])
        self.mask = self._tensor([[1] * len(ids) + [0] * (width - len(ids)) for ids in prompts])
        self.encoded = model.get_encoder()(input_ids=ids, attention_mask=self.mask)
        self.ids = self._tensor([start] * len(prompts))
        self.cache: Any = None
        self.cache_name = _cache_name(model)

    def next_logits(self) -> Tensor:
        inputs = {"encoder_outputs": self.encoded, "attention_mask": self.mask, "decoder_input_ids": self.ids}
        output = self.model(**inputs, **{self.cache_name: self.cache}, use_cache=True)
        self.cache = getattr(output, self.cache_name)
        return output.logits[:, -1]

    def extend(self, kept: list[int], tokens: list[int]) -> None:
        self.ids = self._tensor(tokens)[:, None]
        if len(kept) < len(self.mask):
            rows = self._tensor(kept)
            self.cache.reorder_cache(rows)
            self.mask, self.encoded.last_hidden_state = self.mask[rows], self.encoded.last_hidden_state[rows]

    def stand_in(self) -> None:
        """A call of the decoder whose result nobody needs. The sequences are lost."""
        self.cache = None
        self.next_logits()

    def _tensor(self, values: list[Any]) -> Tensor:
        return send(torch.tensor(values), self.device)


def _try_cache(model: Any, uncached: Start) -> bool:
    """On prompts of unlike lengths, of which one is doubled and one ends early."""
    if "position_ids" not in own_input_names(model) or switching_length(model):  # A short probe would not show these.
        return False
    dtype = compute_dtype(model.get_input_embeddings().weight)
    long, short, more = (probe_ids(model, length, length)[0].tolist() for length in (9, 2, 3))

    def logits(start: Start) -> Tensor:
        continuation = start([long, short, short])
        found = [continuation.next_logits()]
        for kept in ([0, 1, 2], [0, 2]):
            continuation.extend(kept, more[: len(kept)])
            found.append(continuation.next_logits())
        joined = torch.cat(found).float()
        return joined - joined.mean(dim=1, keepdim=True)  # What all logits share must not hide a fault.

    try:
        return relative_error(logits(partial(_Cached, model)), logits(uncached)) <= tolerance_for(dtype)
    except MODEL_ERRORS:
        return False
