"""Answer a benchmark's requests with the model in training, on any layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
import transformers
from lm_eval.models.utils import postprocess_generated_text
from lm_eval.models.utils_hf import stop_sequences_criteria
from torch import Tensor, nn

from toolkit import liveness, seeds
from toolkit.console import progress_bar
from toolkit.core.engine import Engine
from toolkit.data.examples.generation import stop_ids
from toolkit.data.rows import IGNORE, answer_row, collate_rows
from toolkit.devices import send
from toolkit.harness.requests import (
    Answer,
    Continuation,
    Generation,
    Likelihood,
    Prompt,
    Request,
    prompt_batches,
    scoring_batches,
)
from toolkit.losses.head import CrossEntropy, Logits, summed_loss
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
                            found[number] = _generate(model, tokenizer, batch, engine.device)
                    else:
                        found[number] = _score(model, decoder, batch)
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
        _score(model, _decoders[model], [Continuation(np.zeros(1, np.int32), np.zeros(1, np.int32))])


# Likelihoods


def _score(model: Any, decoder: Decoder | PlainDecoder, batch: list[Continuation]) -> list[Likelihood]:
    """Equal inputs run once."""
    keys = [each.inputs.tobytes() for each in batch]
    longest = dict(sorted(zip(keys, batch, strict=True), key=lambda pair: len(pair[1].targets)))
    rows = collate_rows([_row(each) for each in longest.values()])
    logits, _ = decoder(model, rows, rows["targets"] != IGNORE)

    ends = dict(zip(longest, np.cumsum([len(each.targets) for each in longest.values()]), strict=True))
    places = [np.arange(ends[key] - len(each.targets), ends[key]) for key, each in zip(keys, batch, strict=True)]
    targets = _tensor(np.concatenate([each.targets for each in batch]), logits.states.device)
    entropy = CrossEntropy(targets)
    summed_loss(_select(logits, np.concatenate(places)), entropy)

    sizes = [len(each.targets) for each in batch]
    losses, hits = entropy.losses.cpu().double().split(sizes), (entropy.predictions == targets).cpu().split(sizes)
    return [Likelihood(-float(loss.sum()), bool(hit.all())) for loss, hit in zip(losses, hits, strict=True)]


def _row(continuation: Continuation) -> dict[str, Any]:
    inputs, targets = continuation.inputs, continuation.targets
    return answer_row(inputs[: len(inputs) - len(targets) + 1].tolist(), targets.tolist())


def _select(logits: Logits, places: np.ndarray) -> Logits:
    if np.array_equal(places, np.arange(len(logits.states))):
        return logits
    index = _tensor(places, logits.states.device)
    shift = logits.shift._replace(values=logits.shift.values[index]) if logits.shift else None
    return replace(logits, states=logits.states[index], shift=shift)


def _tensor(values: Any, device: torch.device) -> Tensor:
    return send(torch.as_tensor(values, dtype=torch.long), device)


# Generation. It is transformers' own, since the harness's scores follow the model's generation settings.


class _Stops(transformers.StoppingCriteria):
    """Ends each row where the harness would end it alone in its batch, and notes how many tokens it had by then."""

    def __init__(self, tokenizer: Any, texts: list[str], ids: Sequence[int], width: int) -> None:
        self.tokenizer, self.ids, self.width = tokenizer, ids, width
        self.spans = {each.sequence: each.sequence_id_len for each in stop_sequences_criteria(tokenizer, texts, 0, 1)}
        self.lengths: dict[int, int] = {}

    def ends(self, tokens: list[int]) -> bool:
        return tokens[-1] in self.ids or any(
            text in self.tokenizer.decode(tokens[-span:]) for text, span in self.spans.items()
        )

    def __call__(self, input_ids: Tensor, scores: Any, **others: Any) -> Tensor:
        written = input_ids[:, self.width :]
        for row, tokens in enumerate(written[:, -max(self.spans.values()) :].tolist()):
            if row not in self.lengths and self.ends(tokens):
                self.lengths[row] = written.shape[1]
        return torch.tensor([row in self.lengths for row in range(len(written))], device=input_ids.device)


def _generate(model: Any, tokenizer: Any, batch: list[Prompt], device: torch.device) -> list[Generation]:
    first, width = batch[0], max(len(prompt.inputs) for prompt in batch)
    # A row is padded with its own first token, so that a repetition penalty finds no other among them.
    ids = np.stack([np.pad(prompt.inputs, (width - len(prompt.inputs), 0), mode="edge") for prompt in batch])
    mask = np.stack([np.arange(width) >= width - len(prompt.inputs) for prompt in batch])
    ends = np.atleast_1d(first.options.get("eos_token_id", stop_ids(model.generation_config))).tolist()
    stops = _Stops(tokenizer, first.stops, ends, width)
    has_beams = first.options["num_beams"] > 1  # Their rows change places, and the batch has one prompt.
    criteria = stop_sequences_criteria(tokenizer, first.stops, width, 1) if has_beams else [stops]
    fixed = {"max_new_tokens": first.new_tokens, "max_length": None, "pad_token_id": 0, "use_cache": True}
    output = model.generate(
        input_ids=_tensor(ids, device),
        attention_mask=_tensor(mask, device),
        stopping_criteria=transformers.StoppingCriteriaList(criteria),
        synced_gpus=False,
        **first.options | fixed | {"return_dict_in_generate": False},
    )
    generations = []
    for row, tokens in enumerate(output[:, width:].tolist()):
        tokens = tokens[: stops.lengths.get(row)]
        text = postprocess_generated_text(tokenizer.decode(tokens, skip_special_tokens=True), first.stops, None)
        generations.append(Generation(text, cut_off=len(tokens) == first.new_tokens and not stops.ends(tokens)))
    return generations
