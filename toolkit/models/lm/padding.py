"""Keep a classifier's output for a row independent of the rows that it is padded to."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from toolkit.core.runner import Runner, evaluating
from toolkit.models.lm.hidden import Layers, asking_for, states_after
from toolkit.models.lm.masks import unread_masks
from toolkit.models.lm.probes import MODEL_ERRORS, probe_ids, relative_error, tolerance_for
from toolkit.models.lm.rotary import own_frequencies, switching_length

_ROUNDING = 1e-5

Most = Callable[[int], int]
"""Gives the largest of the ranks' counts."""


class Padding(Enum):
    EITHER = "on the tokenizer's side; either is exact for this model"
    RIGHT = "on the right; on the left it would change this model's scores"
    LEFT = "on the left; on the right it would change this model's scores"
    NONE = "none, since any would change this model's scores: rows of one length run together"


def choose_padding(runner: Runner) -> Padding | None:
    """By trying both sides on the model. None for one that is not a transformers model of text."""
    model = runner.model
    if not isinstance(model, transformers.PreTrainedModel) or model.main_input_name != "input_ids":
        return None
    with evaluating(model):
        return runner.gather(runner.run(_try_sides))[0]


def _try_sides(model: Any) -> Padding | None:
    config, weight = model.config.get_text_config(), next(model.parameters())
    pad, end = getattr(config, "pad_token_id", None) or 0, getattr(config, "eos_token_id", None)

    def logits(left: int, right: int) -> Tensor:
        found = []
        for seed in range(2):
            ids = probe_ids(model, 6, seed)
            if model.config.is_encoder_decoder and isinstance(end, int):  # It classifies by its last end token.
                ids[0, -1] = end
            ids[ids == pad] = pad - 1 if pad else 1
            mask = F.pad(torch.ones_like(ids), (left, right))
            output = model(input_ids=F.pad(ids, (left, right), value=pad), attention_mask=mask)
            found.append(output.logits)
        return torch.cat(found)

    try:
        with torch.autocast(weight.device.type, enabled=False):
            alone = logits(0, 0)
            left, right = relative_error(logits(5, 0), alone), relative_error(logits(0, 5), alone)
    except MODEL_ERRORS:
        return None  # It takes more than text, or is no classifier of whole rows.
    if min(left, right) > tolerance_for(alone.dtype):
        return Padding.NONE
    if max(left, right) <= _ROUNDING:
        return Padding.EITHER
    return Padding.LEFT if right > max(_ROUNDING, 4 * left) else Padding.RIGHT


class Classified(NamedTuple):
    logits: Tensor
    states: Tensor | None
    """(rows, positions, layers * width), after the layers that were asked for."""


def classify(model: Any, inputs: Mapping[str, Any], layers: Layers = ()) -> Classified:
    """With the rows as they are padded."""
    output = model(**inputs, **asking_for(layers))
    return Classified(getattr(output, "logits", output), states_after(output, layers) if layers else None)


def classify_apart(
    model: Any, inputs: Mapping[str, Any], layers: Layers, padding: Padding, most: Most | None
) -> Classified:
    """What each row would get alone. `most` joins ranks that must run the model equally often."""
    if padding is Padding.EITHER:
        return _together(model, inputs, layers)
    order = inputs["attention_mask"].long().argsort(dim=1, descending=padding is not Padding.LEFT, stable=True)
    inputs = {name: _moved(value, order) for name, value in inputs.items()}
    logits, states = (
        _by_length(model, inputs, layers, most) if padding is Padding.NONE else _together(model, inputs, layers)
    )
    return Classified(logits, _moved(states, order.argsort(dim=1)) if layers else None)


def _together(model: Any, inputs: Mapping[str, Any], layers: Layers) -> Classified:
    mask = inputs["attention_mask"]
    scope: Any = nullcontext()
    if switch := switching_length(model):
        scope = own_frequencies(model, mask.sum(dim=1, keepdim=True).expand_as(mask), switch)
        inputs = {"position_ids": (mask.cumsum(dim=1) - 1).clamp(min=0), **inputs}
    with scope, unread_masks():
        return classify(model, inputs, layers)


def _moved(value: Any, order: Tensor) -> Any:
    if not _is_per_token(value, order):
        return value
    return value.take_along_dim(order if value.ndim == 2 else order[..., None], dim=1)


def _is_per_token(value: Any, mask: Tensor) -> bool:
    """A number for each token, or a vector such as its box on a page."""
    return isinstance(value, Tensor) and value.ndim <= 3 and value.shape[:2] == mask.shape


def _by_length(model: Any, inputs: Mapping[str, Any], layers: Layers, most: Most | None) -> Classified:
    lengths = inputs["attention_mask"].sum(dim=1)
    groups = [(lengths == length).nonzero()[:, 0] for length in lengths.unique()]
    run = partial(_unpadded, model, inputs, layers, lengths)
    parts, order = [run(rows) for rows in groups], torch.cat(groups).argsort()
    logits = torch.cat([part.logits for part in parts])[order]
    most_calls = most(len(groups)) if most else len(groups)
    for _ in range(most_calls - len(groups)):
        logits = logits + 0 * run(groups[0][:1]).logits.sum()
    states = [part.states for part in parts if part.states is not None]
    return Classified(logits, torch.cat(states)[order] if states else None)


def _unpadded(model: Any, inputs: Mapping[str, Any], layers: Layers, lengths: Tensor, rows: Tensor) -> Classified:
    mask, length = inputs["attention_mask"], int(lengths[rows[0]])
    taken = {name: value[rows] for name, value in inputs.items() if isinstance(value, Tensor)}
    taken |= {name: value[:, :length] for name, value in taken.items() if _is_per_token(inputs[name], mask)}
    logits, states = classify(model, {**inputs, **taken}, layers)
    return Classified(logits, None if states is None else F.pad(states, (0, 0, 0, mask.shape[1] - length)))
