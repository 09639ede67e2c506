"""What a benchmark asks of a model, as token ids, and how that is cut into batches."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from toolkit.devices import send
from toolkit.loader.bins import padded_batches

T = TypeVar("T")

BATCH_TOKENS = 8192
"""With padding. It bounds a batch unless `--eval.micro_batch_size` does."""


@dataclass(eq=False)
class Continuation:
    """Score `targets`, which follow the last positions of `inputs`."""

    inputs: np.ndarray
    targets: np.ndarray
    is_cut: bool = False


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool


@dataclass(eq=False)
class Prompt:
    """Write on from `inputs`, until a text of `stops`."""

    inputs: np.ndarray
    new_tokens: int
    stops: list[str]
    options: dict[str, Any]
    """For transformers' `generate`."""
    pads: bool
    """Whether those allow padding. Some count a row's tokens, or look for repeats among them."""
    is_cut: bool = False


class Generation(NamedTuple):
    text: str
    cut_off: bool


Request = Continuation | Prompt
Answer = Likelihood | Generation


def as_ids(values: np.ndarray, device: torch.device) -> torch.Tensor:
    return send(torch.as_tensor(values, dtype=torch.long), device)


def scoring_batches(requests: Iterable[Request], rows: int | None) -> list[list[Continuation]]:
    """Continuations with equal inputs, such as choices of one token each, are in one batch and count as one row."""
    continuations = (each for each in requests if isinstance(each, Continuation))
    groups = _grouped(continuations, lambda each: each.inputs.tobytes())
    batches = _batches(groups, lambda group: len(group[0].inputs), rows)
    return [[each for group in batch for each in group] for batch in batches]


def prompt_batches(requests: Iterable[Request], rows: int | None, model_pads: bool) -> list[list[Prompt]]:
    """Each has one set of options. Where padding would change an answer, its prompts have one length too."""

    def kind(prompt: Prompt) -> Hashable:
        length = None if model_pads and prompt.pads else len(prompt.inputs)
        return repr((prompt.new_tokens, prompt.stops, prompt.options, length))

    batches = []
    for group in _grouped((each for each in requests if isinstance(each, Prompt)), kind):
        has_beams = group[0].options.get("num_beams", 1) > 1
        batches += _batches(group, lambda prompt: len(prompt.inputs) + prompt.new_tokens, 1 if has_beams else rows)
    return batches


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _batches(items: list[T], length: Callable[[T], int], rows: int | None) -> list[list[T]]:
    """The longest come first, so that memory runs out at once if it does."""
    items = sorted(items, key=length, reverse=True)
    return padded_batches(items, lambda item: 1, rows) if rows else padded_batches(items, length, BATCH_TOKENS)
