"""Take a GPU's paths on a CPU's tensors, where the two keep different things for the backward pass."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from toolkit.devices import compute_dtype
from toolkit.distributed.team import Team
from toolkit.losses import head
from toolkit.models.lm import attention, packing

_layer_norm, _softmax = F.layer_norm, F.softmax


@contextmanager
def kernels(on_cpu: bool) -> Iterator[None]:
    replacements: list[tuple[object, str, object]] = [(head, "top_class", lambda logits: logits.argmax(dim=1))]
    replacements += [(Team, name, _collective) for name in ("sum", "exchange")]
    if not on_cpu:
        replacements += [
            (head, "_kind", lambda device: "other"),
            (attention, "takes_flash", lambda device: True),
            (packing, "takes_flash", lambda device: True),
            (F, "scaled_dot_product_attention", _fused_attention),
            (F, "dropout", _fused_dropout),
            (F, "layer_norm", _layer_norm_in_fp32),
            (F, "softmax", _softmax_in_fp32),
        ]
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        yield


def _collective(team: Team, tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kwargs: Any
) -> Tensor:
    """With dropout or a trained bias, a CPU would keep every score."""
    dtype = compute_dtype(query)
    query, key, value = (each.to(dtype) for each in (query, key, value))
    if key.shape[1] != query.shape[1]:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
    bias = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:3], key.shape[2])
    return torch.ops.aten._scaled_dot_product_efficient_attention(query, key, value, bias, True)[0]


def _fused_dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Its mask takes one byte for each value."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


def _layer_norm_in_fp32(input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """CUDA's autocast does this, and a CPU's does not."""
    if torch.is_autocast_enabled("cpu"):
        input, args = input.float(), tuple(each.float() if isinstance(each, Tensor) else each for each in args)
    return _layer_norm(input, *args, **kwargs)


def _softmax_in_fp32(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Tensor:
    return _softmax(input, dim, dtype=dtype or (torch.float32 if torch.is_autocast_enabled("cpu") else None))
