"""Run the tokens with which documents begin alike only once. A causal model gives them the same states in each."""

from collections import Counter
from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from toolkit.devices import send
from toolkit.losses.head import Repeats
from toolkit.models.lm.attention import SharingDocuments
from toolkit.models.lm.packing import Call, documents_of, flat_row

# Less is not worth the copies of keys and values. Packed text, which shares a word by chance, then keeps its shape.
SHORTEST_PREFIX, LEAST_SAVING = 8, 1 / 32


class _Document(NamedTuple):
    copy: int
    """Only documents with the same number share."""
    content: bytes
    start: int
    length: int


def lay_out_sharing(batch: Mapping[str, Tensor], device: torch.device, copies_share: bool) -> Call | None:
    """One row without padding, which has each shared token once. None where that would save too little."""
    real, lengths = documents_of(batch)
    ids, positions = (batch[name].flatten()[real] for name in ("input_ids", "position_ids"))
    tokens = torch.stack([ids, positions], dim=1).numpy()
    documents = _in_order(tokens, lengths.tolist(), copies_share)
    shared = [0, *(_shared(tokens, *neighbours) for neighbours in pairwise(documents))]
    if sum(shared) < LEAST_SAVING * len(tokens):
        return None

    slots, held, of_documents, size = torch.empty_like(real), [], [], 0
    before = slots[:0]
    for (_, _, start, length), count in zip(documents, shared, strict=True):
        before = torch.cat([before[:count], torch.arange(size, size + length - count)])
        slots[start : start + length] = before
        if count < length:  # Otherwise it has no token of its own, and attention need not know of it.
            held.append(torch.arange(start + count, start + length))
            of_documents.append(before)
            size += length - count
    row = flat_row(ids[torch.cat(held)], positions[torch.cat(held)], device)
    return Call(row | {"documents": SharingDocuments(of_documents, list(map(len, held)), device)}, real, slots)


def _in_order(tokens: np.ndarray, lengths: list[int], copies_share: bool) -> list[_Document]:
    """Sorted by content. Of all the earlier ones, a document then shares the most with its neighbour."""
    documents, seen, start = [], Counter[bytes](), 0
    for length in lengths:
        content = tokens[start : start + length].tobytes()
        documents.append(_Document(0 if copies_share else seen[content], content, start, length))
        seen[content] += 1
        start += length
    return sorted(documents)


def _shared(tokens: np.ndarray, first: _Document, second: _Document) -> int:
    length, opening = min(first.length, second.length), SHORTEST_PREFIX * tokens[0].nbytes
    if first.copy != second.copy or length < SHORTEST_PREFIX or first.content[:opening] != second.content[:opening]:
        return 0
    ours, theirs = (tokens[each.start : each.start + length] for each in (first, second))
    differs = (ours != theirs).any(axis=1)
    return int(differs.argmax()) if differs.any() else length


def repeated_targets(call: Call, batch: Mapping[str, Tensor], wanted: Tensor, device: torch.device) -> Repeats | None:
    """The `wanted` positions that have the state and the target of another, as the answers in a few-shot prompt do."""
    keep = wanted.flatten()[call.tokens]
    pairs = call.slots[keep].numpy() << 32 | batch["targets"].flatten()[call.tokens[keep]].numpy().astype(np.uint32)
    _, *found = np.unique(pairs, return_index=True, return_inverse=True, return_counts=True)
    if len(found[0]) >= (1 - LEAST_SAVING) * len(pairs):
        return None
    return Repeats(*(send(torch.from_numpy(each), device) for each in found))
