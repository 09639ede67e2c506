"""Sample answers within a step. A sample depends on its own seed alone, and not on its batch or rank."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn

from toolkit import liveness, seeds
from toolkit.core.context import StepContext
from toolkit.data.examples.generation import stop_ids
from toolkit.devices import send
from toolkit.errors import UsageError
from toolkit.loader.rows import Row
from toolkit.models.limits import positions
from toolkit.models.lm.continuation import Continuation, Decoding, choose_continuation, decoder_start
from toolkit.models.lm.plain import is_plain


@dataclass
class Sample:
    """One answer to a prompt."""

    prompt: list[int]
    tokens: list[int] = field(default_factory=list)
    """The sampled ids, with the stop token that ended them."""
    cut_off: bool = True
    """Whether `max_new_tokens` or the model's positions ran out before a stop token came."""


class Draw(NamedTuple):
    """A sample that is yet to be filled."""

    sample: Sample
    most_tokens: int
    seed: int


@dataclass(frozen=True)
class Sampler:
    stops: Collection[int]
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    vocabulary: int | None = None
    """Only ids below it are drawn."""

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UsageError(f"The temperature must be at least 0, not {self.temperature!r}.")
        if self.top_k is not None and (not isinstance(self.top_k, int) or self.top_k < 1):
            raise UsageError(f"top_k must be a whole number of at least 1, or None for all tokens, not {self.top_k!r}.")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UsageError(f"top_p must be above 0 and at most 1, not {self.top_p!r}.")

    def fill(
        self, continuation: Continuation, draws: list[Draw], before_call: Callable[[], object] = lambda: None
    ) -> None:
        """Sample one batch, whose draws have the same `most_tokens`. A sequence leaves it at its stop token."""
        samples = [draw.sample for draw in draws]
        generators = [np.random.default_rng(draw.seed) for draw in draws]
        for _ in range(draws[0].most_tokens):
            liveness.progress()
            before_call()
            tokens = self._choose(continuation.next_logits()[:, : self.vocabulary].float(), generators).tolist()
            for each, token in zip(samples, tokens, strict=True):
                each.tokens.append(token)
                each.cut_off = token not in self.stops
            kept = [index for index, each in enumerate(samples) if each.cut_off]
            if not kept:
                return
            samples, generators = [samples[index] for index in kept], [generators[index] for index in kept]
            continuation.extend(kept, [tokens[index] for index in kept])

    def _choose(self, logits: Any, generators: list[np.random.Generator]) -> Tensor:
        if self.temperature == 0:
            return logits.argmax(dim=1)
        logits = logits / self.temperature
        if self.top_k is not None:
            logits = transformers.TopKLogitsWarper(self.top_k)(None, logits)
        if self.top_p is not None:
            logits = transformers.TopPLogitsWarper(self.top_p)(None, logits)
        return _gumbel_max(logits, generators)


def _gumbel_max(logits: Tensor, generators: list[np.random.Generator]) -> Tensor:
    """One token from each row's softmax: first a block of tokens, and then a token of that block.

    A search of the cumulative sums would let rounding change about one token in a hundred of a large vocabulary.
    Here it must reverse two nearly equal scores. The blocks keep the noise small enough to make on the host, so it is
    the same for every device.
    """
    rows, width = logits.shape
    side = math.ceil(math.sqrt(width))
    blocks = F.pad(logits, (0, side * side - width), value=-math.inf).view(rows, side, side)
    drawn = np.stack([generator.gumbel(size=(2, side)) for generator in generators], axis=1)
    of_blocks, of_tokens = send(torch.from_numpy(drawn).float(), logits.device)
    block = (blocks.logsumexp(dim=2) + of_blocks).argmax(dim=1)
    chosen = blocks[torch.arange(rows, device=logits.device), block]
    return block * side + (chosen + of_tokens).argmax(dim=1)


def sample(
    context: StepContext,
    rows: Sequence[Row],
    *,
    max_new_tokens: int,
    count: int = 1,
    stop: int | Collection[int] | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float | None = None,
    batch_size: int = 64,
    module: nn.Module | None = None,
) -> list[list[Sample]]:
    """`count` samples for each row, whose data is a prompt's ids or has them as "prompt". Every rank must call it.

    An encoder-decoder's prompt is its input. `stop` is by default the model's own end tokens. `module` samples in the
    model's place.
    """
    model: Any = context.model if module is None else module
    for name, value in {"max_new_tokens": max_new_tokens, "count": count, "batch_size": batch_size}.items():
        if not isinstance(value, int) or value < 1:
            raise UsageError(f"sample needs a {name} of at least 1, not {value!r}.")
    sampler = Sampler(stops_of(model, stop), temperature, top_k, top_p)
    return sample_with(context, model, sampler, rows, max_new_tokens, positions(model), count, batch_size)


def sample_with(
    context: StepContext,
    model: Any,
    sampler: Sampler,
    rows: Sequence[Row],
    max_new_tokens: int,
    limit: int | None,
    count: int = 1,
    batch_size: int = 64,
    batch_tokens: int | None = None,
) -> list[list[Sample]]:
    """`limit` has the positions that a sample must fit in. An encoder-decoder starts as the trained model does."""
    start = []
    if _has_encoder(model):
        start = decoder_start(context.model if _has_encoder(context.model) else model)
    groups = []
    for row in rows:
        prompt = _prompt_of(row, None if start else limit)
        most_tokens = min(max_new_tokens, limit - len(start or prompt)) if limit else max_new_tokens
        # With the prompt's length in it, a later turn of one conversation gets noise of its own.
        seed = seeds.derive(context.seed, "sample", context.training, context.step, int(row.place), len(prompt))
        groups.append([Draw(Sample(list(prompt)), most_tokens, seeds.derive(seed, number)) for number in range(count)])

    def anyone_works(this_rank_does: bool) -> bool:
        return context.sharded and context.any(this_rank_does)

    batches = in_batches([draw for group in groups for draw in group], batch_size, batch_tokens)
    fill = partial(_decode_batches, start=start) if start else fill_batches
    context.run(model, lambda model: fill(model, sampler, batches, anyone_works))
    return [[draw.sample for draw in group] for group in groups]


def _has_encoder(model: Any) -> bool:
    return not is_plain(model) and model.config.is_encoder_decoder


def _decode_batches(
    model: nn.Module,
    sampler: Sampler,
    batches: list[list[Draw]],
    anyone_works: Callable[[bool], bool],
    start: list[int],
) -> None:
    """As `fill_batches`. The ranks of a sharded model also run its encoder together, once for each round of batches."""
    waiting = batches[::-1]
    with torch.compiler.set_stance("force_eager"):
        while anyone_works(bool(waiting)) or waiting:
            batch = waiting.pop() if waiting else []
            decoding = Decoding(model, start, [draw.sample.prompt for draw in batch] or [start])
            if batch:
                sampler.fill(decoding, batch, before_call=lambda: anyone_works(True))
            while anyone_works(False):
                decoding.stand_in()


def fill_batches(
    model: nn.Module,
    sampler: Sampler,
    batches: Iterable[list[Draw]],
    anyone_works: Callable[[bool], bool] = lambda this_rank_does: False,
) -> None:
    """Where the model is sharded, every rank calls this, and `anyone_works` asks them all before each of its calls."""
    with torch.compiler.set_stance("force_eager"):  # Compiled blocks would compile again for each new shape.
        start = choose_continuation(model)
        for batch in batches:
            sampler.fill(start([draw.sample.prompt for draw in batch]), batch, before_call=lambda: anyone_works(True))
        while anyone_works(False):  # The others need this rank's shards for each of their calls.
            start([[0]]).next_logits()


def stops_of(model: Any, stop: int | Collection[int] | None = None) -> set[int]:
    if stop is None:
        return set() if is_plain(model) else set(stop_ids(model.generation_config))
    return set(_ids([stop] if isinstance(stop, Integral) else stop, "stop"))


def _prompt_of(row: Row, limit: int | None) -> list[int]:
    if not isinstance(row, Row):
        raise UsageError("sample takes the rows that prepare_step received, or Row(row.place, ids) for each of them.")
    if isinstance(row.data, Mapping) and "prompt" not in row.data:
        raise UsageError(f'A row to sample for has no "prompt" (found: {", ".join(row.data)}). Give it the ids there.')
    prompt = _ids(row.data["prompt"] if isinstance(row.data, Mapping) else row.data, "A prompt")
    if not prompt:
        raise UsageError("A prompt is empty. Start it with a token, such as the tokenizer's eos_token_id.")
    if limit and len(prompt) >= limit:
        raise UsageError(
            f"A prompt of {len(prompt):,} tokens leaves no room in the model's {limit:,} positions. Cut it, or leave "
            "its row out."
        )
    return prompt


def _ids(values: Any, what: str) -> list[int]:
    try:
        return [operator.index(value) for value in values]
    except TypeError:
        raise UsageError(f"{what} must be token ids, not {repr(values)[:60]}. Tokenize it first.") from None


def in_batches(draws: Iterable[Draw], size: int, tokens: int | None = None) -> list[list[Draw]]:
    """Prompts of like lengths go together. With equal `most_tokens`, no batch outgrows the model's positions.

    A batch has at most `size` draws. It can come to hold at most `tokens`, padding included, unless one draw has more.
    """
    batches: list[list[Draw]] = []
    for draw in sorted(draws, key=lambda draw: len(draw.sample.prompt)):
        last = batches[-1] if batches else []
        padded = (len(last) + 1) * (len(draw.sample.prompt) + draw.most_tokens)
        has_room = len(last) < size and (tokens is None or padded <= tokens)
        if last and has_room and last[0].most_tokens == draw.most_tokens:
            last.append(draw)
        else:
            batches.append([draw])
    return batches
