"""Answer a benchmark's requests with the model in training, on any layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import nn

from toolkit import liveness, seeds
from toolkit.console import progress_bar
from toolkit.core.engine import Engine
from toolkit.harness.generating import generate
from toolkit.harness.likelihoods import score
from toolkit.harness.requests import (
    Answer,
    Continuation,
    Prompt,
    Request,
    prompt_batches,
    scoring_batches,
)
from toolkit.models.lm.checks import choose_head, unchecked_decoder
from toolkit.models.lm.continuation import has_exact_cache
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.plain import PlainDecoder, is_plain

_decoders: WeakKeyDictionary[nn.Module, Decoder | PlainDecoder] = WeakKeyDictionary()


def answer(
    engine: Engine, tokenizer: Any, requests: Sequence[Request], rows: int | None, name: str
) -> dict[Request, Answer]:
    """The main process gives the requests, and gets the answers. Every rank must call this.

    The batches and their seeds are settled before they are dealt out, so no answer depends on the number of ranks.
    """
    world = engine.world
    with torch.compiler.set_stance("force_eager"):  # Compiled blocks would compile again for each new shape.
        decoder = _decoder(engine)
        generates = world.on_main(lambda: any(isinstance(request, Prompt) for request in requests))
        pads = generates and engine.infer(has_exact_cache)
        batches: list[Any] = [*prompt_batches(requests, rows, pads), *scoring_batches(requests, rows)]
        numbered = list(enumerate(batches))
        shares = [numbered[data_rank :: engine.data_size] for data_rank in world.gather_to_main(engine.data_rank)]
        own = world.scatter(shares)
        found: dict[int, Sequence[Answer]] = {}

        def run(model: Any) -> None:
            bar = progress_bar(total=len(own), desc=f"evaluating {name}", unit="batch", leave=False, delay=1)
            with bar, _in_step(engine, model):
                for number, batch in own:
                    if isinstance(batch[0], Prompt):
                        with seeds.seeded(number, engine.device):
                            found[number] = generate(model, tokenizer, batch, engine.device)
                    else:
                        found[number] = score(model, decoder, batch)
                    bar.update()

        engine.infer(run)
    answers: dict[Request, Answer] = {}
    for of_rank in world.gather_to_main(found if engine.counts_rows else {}):
        for number, of_batch in of_rank.items():
            answers.update(zip(batches[number], of_batch, strict=True))
    return answers


def _decoder(engine: Engine) -> Decoder | PlainDecoder:
    """Rows of like lengths share a batch, so packing them would gain little. The head runs in chunks where it can."""
    model = engine.model
    if model not in _decoders:
        if is_plain(model):
            _decoders[model] = engine.infer(unchecked_decoder)
        else:
            _decoders[model] = Decoder(head=choose_head(engine, wanted=True)[0], one_call=True)
    return _decoders[model]


@contextmanager
def _in_step(engine: Engine, model: Any) -> Iterator[None]:
    """Each call of the model shows progress. Of a sharded one, every rank makes as many as the busiest."""

    def before_call(*arguments: Any) -> None:
        liveness.progress()
        if engine.sharded:
            engine.world.any([True])

    with model.register_forward_pre_hook(before_call, prepend=True):
        yield
    while engine.sharded and engine.world.any([False])[0]:
        score(model, _decoders[model], [Continuation(np.zeros(1, np.int32), np.zeros(1, np.int32))])
