"""The type that each weight of an export is stored in."""

import copy
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from toolkit.errors import UsageError
from toolkit.models.streamed import Streamed, rows_of, streamed

_ROUNDED = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


def rounded(tensors: Mapping[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """In fp32, nothing is rounded: each keeps its type."""
    if dtype == torch.float32:
        return dict(tensors)
    return {name: _cast(name, tensor, dtype) for name, tensor in tensors.items()}


def rounded_as_transformers_loads(model: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """The state of a model. What it keeps in fp32, such as a router's bias, stays so."""
    with torch.device("meta"):
        pattern = type(model)._from_config(copy.deepcopy(model.config), dtype=dtype)
    types = {name: tensor.dtype for name, tensor in pattern.state_dict().items()}
    kept = [re.compile(name.replace("*", ".*")) for name in pattern._get_dtype_plan(dtype)]
    cast: dict[Tensor, Tensor] = {}
    state = model.state_dict(keep_vars=True)
    for name, tensor in state.items():
        if tensor not in cast:
            is_kept = dtype == torch.float32 or types.get(name) != dtype or any(each.search(name) for each in kept)
            cast[tensor] = _cast(name, tensor, torch.promote_types(tensor.dtype, torch.float32) if is_kept else dtype)
    return {name: cast[tensor] for name, tensor in state.items()}


def state_in_config(config: Any, dtype: torch.dtype) -> None:
    config.dtype = dtype
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None and part.dtype is not None:
            state_in_config(part, dtype)


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    tensor = tensor.detach()
    if tensor.dtype not in _ROUNDED:
        return tensor
    if isinstance(tensor, Streamed):
        rows = rows_of(tensor)
        return streamed(tensor.shape, dtype, lambda block: _without_overflow(name, rows(block), dtype))
    return _without_overflow(name, tensor, dtype)


def _without_overflow(name: str, values: Tensor, dtype: torch.dtype) -> Tensor:
    cast = values.to(dtype)
    if values.dtype == dtype or not cast.isinf().any():
        return cast
    if len(lost := values[cast.isinf() & values.isfinite()]):
        kind, others = ("fp16", "bf16 or fp32") if dtype == torch.float16 else ("bf16", "fp32")
        raise UsageError(
            f"{name} holds {float(lost[0]):.6g}, and {kind} ends at {torch.finfo(dtype).max:.6g}. Nothing was "
            f"exported, and the checkpoint is as it was. Run again with --export.dtype {others}."
        )
    return cast
