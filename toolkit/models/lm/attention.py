"""An attention implementation that pays only for each document's own tokens.

It is registered with transformers, and acts as `sdpa` unless the forward pass is given `documents`.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from toolkit.devices import compute_dtype, send
from toolkit.models.lm import cpu_attention

NAME = "by_document"

_UNSERVED = {"softcap": "caps its scores", "position_bias": "adds a bias to its scores", "s_aux": "has sinks"}

_unmasked: ContextVar[bool] = ContextVar("unmasked", default=False)


class Unserved(ValueError):
    """A layer wants more than causal attention in a window."""


class Window(NamedTuple):
    """Stands in for a sliding-window mask, so that the model itself hands it to the layers that have the window."""

    size: int
    """The tokens that one sees, itself included."""


class Options(NamedTuple):
    scale: float
    dropout: float = 0.0
    window: int | None = None


class _Borders(NamedTuple):
    """Of texts that lie end to end, as the flash kernel takes them."""

    places: Tensor
    longest: int

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "_Borders":
        places = send(torch.tensor([0, *accumulate(lengths)], dtype=torch.int32), device)
        torch._dynamo.maybe_mark_dynamic(places, 0)  # Or the second batch would compile again.
        # A bound that seldom changes, for compiled blocks. At 1, the kernel would take a path meant for decoding.
        return cls(places, max(128, 1 << (max(lengths) - 1).bit_length()))


class Documents:
    """The lengths of the documents that lie end to end in a batch of one row."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths = self.query_lengths = lengths
        self.borders = self.query_borders = _Borders.of(lengths, device)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """From (1, heads, tokens, size) to (1, tokens, heads, size)."""
        if takes_flash(query.device) and query.dtype != torch.float32:
            return self.all_at_once(query, key, value, options)
        return self.one_by_one(query, key, value, options)

    def all_at_once(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """In torch's flash kernel. `varlen_attn` wraps it without dropout or, in 2.11, grouped queries."""
        size = 8 * math.ceil(max(query.shape[3], value.shape[3]) / 8)  # It takes one head size, a multiple of 8.
        tensors = (_widened(each[0].transpose(0, 1), size).contiguous() for each in (query, key, value))
        output = torch.ops.aten._flash_attention_forward(
            *tensors,
            self.query_borders.places,
            self.borders.places,
            self.query_borders.longest,
            self.borders.longest,
            options.dropout,
            True,  # Causal. Where a document has fewer queries than keys, they are those of its last tokens.
            False,  # No debug mask.
            scale=options.scale,
            window_size_left=-1 if options.window is None else options.window - 1,
            window_size_right=0,
        )[0]
        return output[None, :, :, : value.shape[3]]

    @torch.compiler.disable  # The lengths differ in every batch.
    def one_by_one(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        keys, values = (each.split(self.lengths, dim=2) for each in (key, value))
        documents = zip(query.split(self.query_lengths, dim=2), keys, values, strict=True)
        return torch.cat([_attend_alone(q, k, v, options).transpose(1, 2) for q, k, v in documents], dim=1)


class Rows:
    """Documents of one length on a CPU, each in a row of its own. Blocks are then compiled whole."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return _attend_alone(query, key, value, options).transpose(1, 2).contiguous()


class SharingDocuments(Documents):
    """Documents that begin alike, of which the row holds each shared token once. Their keys and values are copied."""

    def __init__(self, slots: list[Tensor], held: list[int], device: torch.device) -> None:
        """`slots` has the places in the row of each document's tokens. The last `held` of them are its own."""
        super().__init__(list(map(len, slots)), device)
        self.query_lengths, self.query_borders = held, _Borders.of(held, device)
        self.slots = send(torch.cat(slots), device)
        torch._dynamo.maybe_mark_dynamic(self.slots, 0)

    def all_at_once(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return super().all_at_once(query, self._whole(key), self._whole(value), options)

    @torch.compiler.disable
    def one_by_one(self, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        return super().one_by_one(query, self._whole(key), self._whole(value), options)

    def _whole(self, tensor: Tensor) -> Tensor:
        """With its tokens outermost in memory, as the kernels take them. The copies' gradients add up in fp32."""
        exact = tensor[0].transpose(0, 1).to(torch.promote_types(tensor.dtype, torch.float32))
        return exact.index_select(0, self.slots).to(tensor.dtype).transpose(0, 1)[None]


def _widened(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[-1] == size else F.pad(tensor, (0, size - tensor.shape[-1]))


def _attend_alone(query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
    """The queries are those of the document's last tokens."""
    length, band = key.shape[2], None
    skipped, window = length - query.shape[2], options.window or length
    if skipped or length > window:
        band = query.new_ones(query.shape[2], length, dtype=torch.bool).tril_(skipped).triu_(skipped + 1 - window)
    elif not options.dropout and cpu_attention.serves(query, value):
        return cpu_attention.attend(query, key, value, options.scale)
    grouped = query.shape[1] != key.shape[1]
    return F.scaled_dot_product_attention(
        query, key, value, band, options.dropout, is_causal=band is None, scale=options.scale, enable_gqa=grouped
    )


def takes_flash(device: torch.device) -> bool:
    """Whether all documents go through one kernel there. A CPU makes a call for each."""
    return device.type != "cpu"


def why_no_kernel(device: torch.device, dtype: torch.dtype) -> str | None:
    """On a GPU, a call for each document would cost more than the mask that it saves."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU from Ampere on"
    if device.type not in ("cpu", "cuda"):
        return f"{device.type} has no such kernel"
    if takes_flash(device) and dtype == torch.float32:
        return "it needs --precision bf16 or fp16"
    return None


@contextmanager
def without_mask() -> Iterator[None]:
    token = _unmasked.set(True)
    try:
        yield
    finally:
        _unmasked.reset(token)


def _mask(*args: Any, local_size: int | None = None, **kwargs: Any) -> Tensor | Window | None:
    if not _unmasked.get():
        return sdpa_mask(*args, local_size=local_size, **kwargs)
    return None if local_size is None else Window(local_size)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | Window | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    documents: Documents | Rows | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    if documents is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, dropout, scaling, **kwargs)
    if isinstance(attention_mask, Tensor):
        raise Unserved("its attention makes masks of its own")
    for name, what in _UNSERVED.items():
        if kwargs.get(name) is not None:
            raise Unserved(f"its attention {what}")
    dtype = compute_dtype(query)
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    options = Options(scale, dropout, attention_mask.size if attention_mask else None)
    return documents.attend(query.to(dtype), key.to(dtype), value.to(dtype), options), None


AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
