"""Trainable rows in a frozen embedding or head, for the tokens that the base model cannot tell apart.

What is trained is each row's change. It starts at zero, stays fp32 beside a bf16 base, and decays towards the base.
"""

import copy
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from toolkit.files import fingerprint
from toolkit.losses.head import Shift

Blocks = Sequence[Sequence[int]]
"""Token ids, in the groups in which a run came to train them."""

NEAR = 0.1
"""A row is like another within this share of its distance from the mean row, or of the typical such distance."""
_SKETCH = 64  # Dimensions in which the nearest row is looked for.
_AT_ONCE = 512


class RowChanges(nn.Module):
    """One parameter for each block, named after its ids, so that a checkpoint never fills it with other tokens'."""

    ids: Tensor

    def __init__(self, blocks: Blocks, like: Tensor) -> None:
        super().__init__()
        device = torch.device("cpu") if like.is_meta else like.device
        self.names = [f"rows_{fingerprint(list(block))[:8]}" for block in blocks]
        for name, block in zip(self.names, blocks, strict=True):
            self.register_parameter(name, nn.Parameter(torch.zeros(len(block), like.shape[1], device=device)))
        ids = torch.tensor([token for block in blocks for token in block], device=device)
        self.register_buffer("ids", ids, persistent=False)

    def values(self) -> Tensor:
        return torch.cat([getattr(self, name) for name in self.names])

    def added_to(self, weight: Tensor) -> Tensor:
        return weight[self.ids].float() + self.values()


class _EmbeddingWithRows(nn.Embedding):
    row_changes: RowChanges

    def forward(self, input: Tensor) -> Tensor:
        ids = self.row_changes.ids
        slots = torch.full((self.num_embeddings,), -1, device=ids.device)
        slots = slots.index_copy(0, ids, torch.arange(len(ids), device=ids.device))[input]
        # The layer's own forward pass, which may scale or normalise, on a table of the trained rows alone.
        small: Any = copy.copy(self)
        small._parameters = self._parameters | {"weight": self.row_changes.added_to(self.weight)}
        small.padding_idx = None
        trained, frozen = super(_EmbeddingWithRows, small).forward(slots.clamp(min=0)), super().forward(input)
        return torch.where(slots[..., None] >= 0, trained.to(frozen.dtype), frozen)


class _HeadWithRows(nn.Linear):
    row_changes: RowChanges

    def forward(self, input: Tensor) -> Tensor:
        logits = super().forward(input)
        return logits.index_add(-1, self.row_changes.ids, self.shift(input).to(logits.dtype))

    def shift(self, states: Tensor) -> Tensor:
        return F.linear(states, self.row_changes.values().to(states.dtype))


@cache
def _with_rows(kind: type) -> type:
    if issubclass(kind, _EmbeddingWithRows | _HeadWithRows):
        return kind
    mixin = _EmbeddingWithRows if issubclass(kind, nn.Embedding) else _HeadWithRows
    return mixin if kind in mixin.__bases__ else type(kind.__name__, (mixin, kind), {})


def is_plain_head(layer: nn.Module) -> bool:
    """Whether its logits are those of its weight and bias, plus `head_shift`."""
    return type(layer) in (nn.Linear, _HeadWithRows)


def head_shift(layer: nn.Module, states: Tensor) -> Shift | None:
    """The tokens that have trained rows in the head, and what those add to their logits."""
    return Shift(layer.row_changes.ids, layer.shift(states)) if isinstance(layer, _HeadWithRows) else None


def add_rows(model: nn.Module, blocks: Mapping[str, Blocks]) -> None:
    """Give each named layer its rows. Tied layers share them, and one that has an adapter needs none."""
    by_weight: dict[Tensor, RowChanges] = {}
    for name, own in blocks.items():
        layer: Any = model.get_submodule(name)
        if isinstance(layer, nn.Embedding | nn.Linear):
            layer.row_changes = by_weight.setdefault(layer.weight, RowChanges(own, layer.weight))
            kind: type = type(layer)
            layer.__class__ = _with_rows(kind)


def layers_with_rows(model: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "row_changes")}


@torch.no_grad()
def merge_rows(model: nn.Module) -> None:
    """Add the changes to the weights, and leave plain layers."""
    layers = layers_with_rows(model).values()
    for weight, changes in {layer.weight: layer.row_changes for layer in layers}.items():
        weight[changes.ids] = changes.added_to(weight).to(weight.dtype)
    for layer in layers:
        del layer.row_changes
        layer.__class__ = type(layer).__bases__[-1]


@torch.no_grad()
def lookalikes(weight: Tensor, ids: Sequence[int]) -> list[int]:
    """Those of `ids` whose row is nearly another token's, as are the rows that pretraining never met."""
    if not ids:
        return []
    generator = torch.Generator().manual_seed(0)
    sample = weight[torch.randperm(len(weight), generator=generator)[:4096]].float()
    mean = sample.mean(dim=0)
    typical = (sample - mean).norm(dim=1).median()
    projection = torch.randn(weight.shape[1], _SKETCH, generator=generator).to(weight.device)
    sketch = torch.cat([(rows.float() - mean) @ projection for rows in weight.split(_AT_ONCE)])
    squares, found = sketch.square().sum(dim=1), []
    for some in torch.tensor(ids, device=weight.device).split(_AT_ONCE):
        distances = torch.addmm(squares, sketch[some], sketch.T, alpha=-2)  # Squared, less a constant for each row.
        nearest = distances.scatter_(1, some[:, None], torch.inf).min(dim=1).indices
        rows = weight[some].float()
        limits = NEAR * (rows - mean).norm(dim=1).clamp(min=typical)
        found += some[(rows - weight[nearest].float()).norm(dim=1) <= limits].tolist()
    return found
