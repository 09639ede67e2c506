"""Stop a transformers model before its head, so that the loss can run the head in chunks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from toolkit.losses.head import Logits
from toolkit.models.trained_rows import head_shift
from toolkit.patching import replacing


class Head(NamedTuple):
    """What the model does to the output of its last linear layer."""

    scale: float = 1.0
    cap: float | None = None


def run_to_head(model: Any, head: Head | None, inputs: Mapping[str, Any]) -> tuple[Tensor, Any]:
    """What goes into the head, or without a `head` the logits; and the model's own output."""
    if head is None:
        output = model(**inputs)
        return output.logits, output
    layer, caught = model.get_output_embeddings(), []

    def catch(states: Tensor) -> Tensor:
        caught.append(states)
        return states.new_zeros(len(states), 0, layer.out_features)  # The rest of the model runs on no positions.

    with replacing(layer, "forward", catch):
        output = model(**inputs)
    return caught[0], output


def head_logits(model: Any, head: Head | None, states: Tensor) -> Logits:
    """For (positions, size) of what `run_to_head` gave."""
    if head is None:
        return Logits(states)
    layer = model.get_output_embeddings()
    dtype = Logits(states, layer.weight).dtype  # Half precision halves what tensor parallel gathers.
    weight, bias = (_whole(each, dtype) if isinstance(each, DTensor) else each for each in (layer.weight, layer.bias))
    return Logits(states, weight, bias, head.scale, head.cap, head_shift(layer, states))


def _whole(split: Any, dtype: torch.dtype) -> Tensor:
    return split.to(dtype).full_tensor()
