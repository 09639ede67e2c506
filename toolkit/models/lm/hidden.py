"""A transformers model's states after some of its layers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.errors import UsageError

Layers = Sequence[int]
"""Counted from the end: -1 is the last layer. Of an encoder-decoder, they are the decoder's."""


class Hidden(NamedTuple):
    states: Tensor
    """(positions, layers * width), with the layers side by side."""
    weights: Tensor | None = None
    """Each position's share of its target. None where a position is a target."""


def asking_for(layers: Layers) -> dict[str, bool]:
    """The model's further inputs."""
    return {"output_hidden_states": True} if layers else {}


def states_after(output: Any, layers: Layers) -> Tensor:
    """(rows, positions, layers * width), from the output of a call that was `asking_for` them."""
    found = getattr(output, "hidden_states", None) or getattr(output, "decoder_hidden_states", None) or ()
    kept = [found[max(layer, -len(found))] for layer in layers if found]  # LayerDrop leaves fewer.
    if len({each.shape for each in kept}) != 1 or kept[0].ndim != 3:
        raise UsageError("--kd.hidden_weight needs models whose layers give states of one shape. Drop it.")
    return torch.cat(kept, dim=2)
