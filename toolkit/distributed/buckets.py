"""Keep DDP's gradients in its buckets, so that accumulating them takes no second copy."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from toolkit.distributed.world import World


def wrap_with_one_copy(root: nn.Module, world: World, wrap: Callable[[nn.Module], nn.Module]) -> nn.Module:
    """`wrap(root)`, for a model that is on its device.

    DDP moves a gradient into its bucket only in a pass that synchronises. Here every new one moves there at once.
    A parameter that no pass uses still has none, so the optimizer leaves it alone, as in one process.
    """
    if world.size == 1:
        return wrap(root)
    trained = [parameter for parameter in root.parameters() if parameter.requires_grad]
    # DDP swaps a gradient that it finds for a view of its bucket. These take no memory.
    marks = [parameter.new_zeros(()).expand_as(parameter) for parameter in trained]
    for parameter, mark in zip(trained, marks, strict=True):
        parameter.grad = mark
    wrapped = wrap(root)
    # Under other settings it lays its buckets out anew after the first step.
    keeps_buckets = (
        isinstance(wrapped, DistributedDataParallel) and wrapped.find_unused_parameters and not wrapped.static_graph
    )
    for parameter, mark in zip(trained, marks, strict=True):
        view, parameter.grad = parameter.grad, None
        if keeps_buckets and view is not None and view is not mark:
            parameter.register_post_accumulate_grad_hook(partial(_move_into, view))
    if keeps_buckets:
        _silence_advice(world)
    return wrapped


def _move_into(view: Tensor, parameter: Tensor) -> None:
    gradient = parameter.grad
    if gradient is not None and gradient.data_ptr() != view.data_ptr() and not gradient.requires_grad:
        parameter.grad = view.copy_(gradient)


class _InPython(torch.autograd.Function):
    """Within `apply`, a warning from torch's C++ becomes a Python warning, which can be filtered."""

    @staticmethod
    def forward(ctx: Any, action: Callable[[], object]) -> None:
        with torch.enable_grad():
            action()


def _silence_advice(world: World) -> None:
    """Once in a process, torch advises against looking for unused parameters. A model of one weight takes that turn."""
    with torch.random.fork_rng(devices=[]):
        layer = nn.Linear(1, 1, bias=False, device="cpu")
    group = world.groups[0]
    small = DistributedDataParallel(layer, process_group=group, find_unused_parameters=True, init_sync=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "find_unused_parameters=True")
        _InPython.apply(lambda: small(torch.ones_like(layer.weight)))
