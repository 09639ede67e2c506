"""A model's repeated blocks: the units of sharding, compilation and activation checkpointing."""

import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.errors import UsageError


def blocks(model: nn.Module) -> list[nn.Module]:
    """The modules that a transformers model names as its blocks, or else the entries of the outermost lists."""
    names = getattr(model, "_no_split_modules", None) or ()
    if declared := [module for module in model.modules() if type(module).__name__ in names]:
        return declared
    if isinstance(model, nn.ModuleList | nn.Sequential):
        found = [blocks(child) if isinstance(child, nn.ModuleList) else [child] for child in model.children()]
    else:
        found = [blocks(child) for child in model.children()]
    return [block for group in found for block in group if next(block.parameters(), None) is not None]


def checkpoint_activations(model: Any) -> None:
    if getattr(model, "supports_gradient_checkpointing", False):
        with warnings.catch_warnings():  # This name is in every transformers 5, and its successor is not.
            warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated", FutureWarning)
            model.gradient_checkpointing_enable()
        return
    if not (found := blocks(model)):
        raise UsageError(
            "--activation_checkpointing found no blocks to recompute. Keep them in an nn.ModuleList or nn.Sequential."
        )
    for block in found:
        if not isinstance(block.forward, partial):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def compile_model(model: nn.Module) -> None:
    """Compile in place, which keeps the parameters' names. Declared blocks are alike, so they compile only once."""
    for module in blocks(model) if getattr(model, "_no_split_modules", None) else [model]:
        module.compile()
    torch._dynamo.config.allow_unspec_int_on_nn_module = True  # Or each layer's index makes a new graph.
    # Each kind of block, with a window or a frozen input, takes graphs for training and for evaluation. Beyond the
    # limit, which is 8 by default, it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)
