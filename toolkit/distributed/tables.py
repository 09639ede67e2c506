"""A frozen embedding and head stay whole under FSDP2.

They would be gathered for all of each pass anyway, and gathering takes twice their size for a moment.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from toolkit.distributed.blocks import blocks
from toolkit.model_info import reloaded_weights


def whole_tables(model: nn.Module, trained: bool, dtype: torch.dtype) -> list[nn.Module]:
    """The layers whose `weight` is not sharded: of a teacher, or of a LoRA base. `dtype` is the run's precision."""
    inside = {module for block in blocks(model) for module in block.modules()}
    outside = [module for module in model.modules() if module not in inside]
    tables: list[nn.Embedding | nn.Linear] = [module for module in outside if isinstance(module, nn.Embedding)]
    sizes = {table.weight.shape[0] for table in tables}
    tables += [module for module in outside if isinstance(module, nn.Linear) and module.out_features in sizes]
    frozen = reloaded_weights(model) if trained else set(model.parameters())
    # FSDP2 casts what it gathers to bf16, and tensor parallel has split a DTensor already.
    weights = {table.weight for table in tables if dtype != torch.bfloat16 or table.weight.dtype == dtype}
    weights = {weight for weight in weights & frozen if not isinstance(weight, DTensor)}
    others = (module for module in model.modules() if module not in tables)
    weights -= {weight for module in others for weight in module.parameters(recurse=False)}
    return [table for table in tables if table.weight in weights]


@contextmanager
def hidden(tables: list[nn.Module]) -> Iterator[None]:
    """FSDP2 leaves alone what it does not see."""
    weights = [table.weight for table in tables]
    for table in tables:
        table.register_parameter("weight", None)
    try:
        yield
    finally:
        for table, weight in zip(tables, weights, strict=True):
            table.weight = weight
