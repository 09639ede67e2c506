"""Lay a batch's documents out for the model, so that none of them sees another."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from toolkit.devices import send
from toolkit.models.lm.attention import Documents, Rows, takes_flash


class Packing(Enum):
    FLAT = "documents packed without padding, each attending to itself"
    JOINED = "documents packed without padding, and kept apart by flash attention"
    MASKED = "documents packed, and kept apart by the attention mask"
    APART = "each document in a row of its own"


class Call(NamedTuple):
    """One forward pass."""

    inputs: dict[str, Any]
    tokens: Tensor
    """Its tokens, as indices into the flattened batch."""
    slots: Tensor
    """Where each of those lies in the flattened output."""


def documents_of(batch: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """The tokens that are no padding, as indices into the flattened batch, and the lengths of their documents."""
    width = batch["input_ids"].shape[1]
    real = (torch.arange(width) < batch["length"][:, None]).flatten().nonzero()[:, 0]
    starts = ((batch["position_ids"].flatten()[real] == 0) | (real % width == 0)).nonzero()[:, 0]
    return real, starts.diff(append=torch.tensor([len(real)]))


def document_lengths(batch: Mapping[str, Tensor], call: Call) -> Tensor:
    """For each (row, position) of a forward pass, the length of its document; 0 for padding."""
    real, lengths = documents_of(batch)
    of_tokens = torch.zeros(batch["input_ids"].numel(), dtype=torch.long)
    of_tokens[real] = lengths.repeat_interleave(lengths)
    of_slots = torch.zeros(call.inputs["input_ids"].shape, dtype=torch.long)
    of_slots.view(-1)[call.slots] = of_tokens[call.tokens]
    return of_slots


def lay_out(batch: Mapping[str, Tensor], packing: Packing, device: torch.device, one_call: bool) -> list[Call]:
    """The forward passes for a batch that is on the CPU, so that nothing here waits for the device."""
    ids, positions = batch["input_ids"], batch["position_ids"]
    real, lengths = documents_of(batch)

    def call(tokens: Tensor, slots: Tensor, **inputs: Tensor) -> Call:
        return Call({name: send(tensor, device) for name, tensor in inputs.items()}, tokens, slots)

    flat, everything = ids.flatten()[real], torch.arange(len(real))
    # Equal lengths need no padding and no mask. But transformers then waits for the device, to search for borders.
    if (lengths == lengths[0]).all() and not (packing is Packing.FLAT and takes_flash(device)):
        rows = call(real, everything, input_ids=flat.view(len(lengths), -1))
        return [rows._replace(inputs=rows.inputs | {"documents": Rows()}) if packing is Packing.FLAT else rows]
    if packing is Packing.FLAT:
        return [lay_out_flat(batch, device)]
    if packing is Packing.JOINED:  # Flash attention looks for borders only in a batch of one row.
        return [call(real, everything, input_ids=flat[None], position_ids=positions.flatten()[real][None])]
    if packing is Packing.MASKED and len(lengths) > len(ids):  # Rows of one document each are better grouped.
        return [call(real, real, input_ids=ids, position_ids=positions)]

    # Documents within a factor of two in length share a call, which bounds the padding.
    sizes = torch.zeros_like(lengths) if one_call else lengths.log2().ceil()
    calls = []
    for size in sizes.unique():
        chosen = sizes == size
        mask = torch.arange(int(lengths[chosen].max())) < lengths[chosen, None]
        mine = chosen.repeat_interleave(lengths)
        padded = torch.zeros_like(mask, dtype=ids.dtype).masked_scatter_(mask, flat[mine])
        calls.append(call(real[mine], mask.flatten().nonzero()[:, 0], input_ids=padded, attention_mask=mask.long()))
    return calls


def lay_out_flat(batch: Mapping[str, Tensor], device: torch.device) -> Call:
    real, lengths = documents_of(batch)
    row = flat_row(batch["input_ids"].flatten()[real], batch["position_ids"].flatten()[real], device)
    return Call(row | {"documents": Documents(lengths.tolist(), device)}, real, torch.arange(len(real)))


def flat_row(ids: Tensor, positions: Tensor, device: torch.device) -> dict[str, Any]:
    """The mask of ones only spares transformers its search for borders."""
    row = {"input_ids": ids, "position_ids": positions, "attention_mask": torch.ones_like(ids)}
    return {name: send(tensor[None], device) for name, tensor in row.items()}


class Selected(NamedTuple):
    states: Tensor
    tokens: Tensor
    """Which token of the flattened batch each of them is for."""


def select(call: Call, output: Tensor, wanted: Tensor) -> Selected:
    """The part of a call's output, (rows, positions, size), that is for the batch's `wanted` positions."""
    keep, states = wanted.flatten()[call.tokens], output.flatten(0, 1)
    if not torch.equal(call.slots[keep], torch.arange(len(states))):
        states = states.index_select(0, send(call.slots[keep], states.device))
    return Selected(states, call.tokens[keep])


def in_batch_order(parts: list[Selected]) -> Tensor:
    if len(parts) == 1:
        return parts[0].states
    states = torch.cat([part.states for part in parts])
    return states[send(torch.cat([part.tokens for part in parts]).argsort(), states.device)]
