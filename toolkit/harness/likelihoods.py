"""The log-probabilities of a batch of continuations, with the head run in chunks and on their targets alone."""

from typing import Any

import numpy as np

from toolkit.data.rows import IGNORE, answer_row, collate_rows
from toolkit.harness.requests import (
    Continuation,
    Likelihood,
    as_ids,
)
from toolkit.losses.head import CrossEntropy, Logits, summed_loss
from toolkit.models.lm.decoder import Decoder
from toolkit.models.lm.plain import PlainDecoder


def score(model: Any, decoder: Decoder | PlainDecoder, batch: list[Continuation]) -> list[Likelihood]:
    """Equal inputs run once."""
    keys = [each.inputs.tobytes() for each in batch]
    longest = dict(sorted(zip(keys, batch, strict=True), key=lambda pair: len(pair[1].targets)))
    rows = collate_rows([_row(each) for each in longest.values()])
    logits, _ = decoder(model, rows, rows["targets"] != IGNORE)

    ends = dict(zip(longest, np.cumsum([len(each.targets) for each in longest.values()]), strict=True))
    places = [np.arange(ends[key] - len(each.targets), ends[key]) for key, each in zip(keys, batch, strict=True)]
    targets = as_ids(np.concatenate([each.targets for each in batch]), logits.states.device)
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
    return logits.at(as_ids(places, logits.states.device))
