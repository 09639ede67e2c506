"""A model's repeated blocks: the units of sharding, compilation and activation checkpointing."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from toolkit.distributed import selective
from toolkit.errors import UsageError

Recompute = bool | Literal["selective"]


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


class LeftOut(nn.Module):
    """Stands in for a block that is like `alike`, with a `forward` of its own."""

    def __init__(self, alike: nn.Module, forward: Callable[..., Any]) -> None:
        super().__init__()
        vars(self).update(alike=alike, forward=forward)

    def __getattr__(self, name: str) -> Any:
        """A model may ask a block what kind of attention it has."""
        if name.startswith("_") or "checkpointing" in name:
            raise AttributeError(name)
        return getattr(vars(self)["alike"], name)


def checkpoint_activations(model: Any, how: Recompute = True) -> None:
    options: dict[str, Any] = {"use_reentrant": False}
    if how == "selective":
        options["context_fn"] = selective.contexts
    if getattr(model, "supports_gradient_checkpointing", False):
        with warnings.catch_warnings():  # This name is in every transformers 5, and its successor is not.
            warnings.filterwarnings("ignore", "`gradient_checkpointing_enable` is deprecated", FutureWarning)
            model.gradient_checkpointing_enable(options)
        return
    _wrap_blocks(model, partial(checkpoint, **options))


def turn_off_dropout(model: nn.Module) -> None:
    """Until `model.train()`. Blocks are still recomputed, which transformers would do only in training mode."""
    recomputing: list[Any] = [each for each in model.modules() if getattr(each, "gradient_checkpointing", False)]
    if recomputing:
        _wrap_blocks(model, recomputing[-1]._gradient_checkpointing_func)
    for module in recomputing:
        module.gradient_checkpointing = False
    for module in model.modules():
        module.training = False  # Not by `eval`, for which a model may swap in kernels that have no backward pass.


def _wrap_blocks(model: nn.Module, recompute: Callable[..., Any]) -> None:
    if not (found := blocks(model)):
        raise UsageError(
            "--activation_checkpointing found no blocks to recompute. Keep them in an nn.ModuleList or nn.Sequential."
        )
    for block in found:
        forward = block.forward
        if isinstance(forward, partial) and forward.func is checkpoint:  # An earlier Engine had this model.
            forward = forward.args[0]
        block.forward = partial(recompute, forward)


def compile_model(model: nn.Module) -> None:
    """Compile in place, which keeps the parameters' names. Declared blocks are alike, so they compile only once."""
    for module in blocks(model) if getattr(model, "_no_split_modules", None) else [model]:
        module.compile()
    torch._dynamo.config.allow_unspec_int_on_nn_module = True  # Or each layer's index makes a new graph.
    # transformers' layers set a variable as they run. Without this, a recomputed block would not be compiled at all.
    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True
    # Each kind of block, with a window or a frozen input, takes graphs for training and for evaluation. Beyond the
    # limit, which is 8 by default, it would run uncompiled.
    torch._dynamo.config.recompile_limit = max(32, torch._dynamo.config.recompile_limit)
