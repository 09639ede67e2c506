"""Causal attention on a CPU that passes over the keys which a query cannot see.

torch's kernel takes 512 keys at a time, so up to that length it computes every score and masks half of them. Here each
block of keys meets only the queries from its own start on, and the parts are joined by their log-sum-exps.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

_KERNEL = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_KERNEL_BACKWARD = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
_BLOCK = 128
_LENGTHS = range(2 * _BLOCK, 1281)  # Shorter or longer, joining the parts costs what they save.


def serves(query: Tensor, value: Tensor) -> bool:
    """For (rows, heads, tokens, size), where there are as many queries as keys."""
    is_in_range = _LENGTHS.start <= query.shape[2] < _LENGTHS.stop
    return query.is_cpu and is_in_range and query.shape[3] == value.shape[3] and query.stride(3) == value.stride(3) == 1


def attend(query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
    return _forward(query, key if key.stride(3) == 1 else key.contiguous(), value, scale)[0]


def _blocks(length: int) -> Iterator[tuple[slice, slice]]:
    """Each block's keys, and the queries that see any of them."""
    size = math.ceil(length / math.ceil(length / _BLOCK))
    return ((slice(start, start + size), slice(start, None)) for start in range(0, length, size))


def _tokens_first(like: Tensor, dtype: torch.dtype) -> Tensor:
    """An empty tensor of that shape, in the kernel's order in memory."""
    rows, heads, tokens, *rest = like.shape
    return like.new_empty(rows, tokens, heads, *rest, dtype=dtype).transpose(1, 2)


def _exact(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


@torch.library.custom_op("toolkit::cpu_attention", mutates_args=())
def _forward(query: Tensor, key: Tensor, value: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    output, totals = _tokens_first(query, _exact(query)), _tokens_first(query[..., 0], _exact(query))
    for keys, queries in _blocks(query.shape[2]):
        part, own = _KERNEL(query[:, :, queries], key[:, :, keys], value[:, :, keys], is_causal=True, scale=scale)
        if keys.start == 0:
            output.copy_(part)
            totals.copy_(own)
        else:
            output[:, :, queries].lerp_(part.to(output.dtype), (own - totals[:, :, queries]).sigmoid_()[..., None])
            totals[:, :, queries] = totals[:, :, queries].logaddexp(own)
    return output.to(query.dtype), totals


@torch.library.custom_op("toolkit::cpu_attention_backward", mutates_args=())
def _gradients(
    incoming: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, totals: Tensor, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    of_query = _tokens_first(query, _exact(query)).zero_()
    of_key, of_value = (_tokens_first(each, each.dtype) for each in (key, value))
    for keys, queries in _blocks(query.shape[2]):
        part, of_key[:, :, keys], of_value[:, :, keys] = _KERNEL_BACKWARD(
            incoming[:, :, queries],
            query[:, :, queries],
            key[:, :, keys],
            value[:, :, keys],
            output[:, :, queries],
            totals[:, :, queries],
            dropout_p=0.0,
            is_causal=True,
            scale=scale,
        )
        of_query[:, :, queries] += part
    return of_query.to(query.dtype), of_key, of_value


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale = inputs
    ctx.save_for_backward(*tensors, *output)


def _backward(ctx: Any, incoming: Tensor, unused: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(incoming, *ctx.saved_tensors, ctx.scale), None


_forward.register_autograd(_backward, setup_context=_keep)
_forward.register_fake(
    lambda query, key, value, scale: (_tokens_first(query, query.dtype), _tokens_first(query[..., 0], _exact(query)))
)
_gradients.register_fake(lambda incoming, *inputs: tuple(_tokens_first(each, each.dtype) for each in inputs[:3]))
