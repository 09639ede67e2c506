"""An attention implementation that pays only for each document's own tokens.

It is registered with transformers, and acts as `sdpa` unless the forward pass is given `documents`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from toolkit.devices import send

NAME = "by_document"

_unmasked: ContextVar[bool] = ContextVar("unmasked", default=False)


class Documents:
    """The lengths of the documents that lie end to end in a batch of one row."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = lengths
        self.longest = 1 << (max(lengths) - 1).bit_length()  # A bound that seldom changes, for compiled blocks.
        self.borders = send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)


def has_fast_kernel(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU, a call for each document would cost more than the mask that it saves."""
    if device.type == "cuda":
        return dtype != torch.float32 and torch.cuda.get_device_capability(device) >= (8, 0)
    return device.type == "cpu"


@contextmanager
def without_mask() -> Iterator[None]:
    token = _unmasked.set(True)
    try:
        yield
    finally:
        _unmasked.reset(token)


def _mask(*args: Any, **kwargs: Any) -> Tensor | None:
    return None if _unmasked.get() else sdpa_mask(*args, **kwargs)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    documents: Documents | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if documents is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    return _by_document(query, key, value, documents, dropout, scaling), None


def _by_document(
    query: Tensor, key: Tensor, value: Tensor, documents: Documents, dropout: float, scale: float | None
) -> Tensor:
    """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
    grouped, device = query.shape[1] != key.shape[1], query.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else query.dtype
    inputs = [tensor.to(dtype) for tensor in (query, key, value)]
    if device == "cuda" and not dropout and dtype != torch.float32:
        q, k, v = (tensor[0].transpose(0, 1).contiguous() for tensor in inputs)
        k, v = (tensor.repeat_interleave(q.shape[1] // k.shape[1], dim=1) if grouped else tensor for tensor in (k, v))
        borders, longest = documents.borders, documents.longest
        options: dict[str, Any] = {"scale": scale, "window_size": (-1, 0)}
        return varlen_attn(q, k, v, borders, borders, longest, longest, **options)[None]  # type: ignore[call-overload]
    return _one_by_one(inputs, documents, dropout, scale, grouped)


@torch.compiler.disable  # The lengths differ in every batch.
def _one_by_one(
    inputs: list[Tensor], documents: Documents, dropout: float, scale: float | None, grouped: bool
) -> Tensor:
    outputs = [
        F.scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped)
        for q, k, v in zip(*(tensor.split(documents.lengths, dim=2) for tensor in inputs), strict=True)
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
