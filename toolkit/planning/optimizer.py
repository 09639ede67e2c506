"""Trace the recipe's own optimizer through a step."""

import copy
import inspect
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from toolkit.optim import OptimConfig, adamw8bit, build_optimizer, modes
from toolkit.optim.muon import BATCH_ELEMENTS, Muon
from toolkit.optim.optimizers import resolve_optimizer
from toolkit.planning.skeleton import Skeleton
from toolkit.planning.tracer import Allocation, Tracer, first_line

_EIGHT_BIT_STEP = {True: 2**23, False: 7e8}  # Bytes, on a CPU or not: it updates a bounded number of values at a time.


class OptimizerNeeds(NamedTuple):
    name: str
    state: dict[nn.Parameter, int]
    """Bytes for each trained weight."""
    per_value: float = 0.0
    """The step's temporary bytes for each trained value, where it works on all weights at once."""
    largest: float = 0.0
    """Otherwise its temporary bytes for the largest, which shrink as that is sharded."""
    unsharded: float = 0.0
    """Those that do not."""
    failure: str = ""
    """Why its step could not be traced, if so. Its state is then taken to be AdamW's."""


def trace_optimizer(
    skeletons: Sequence[Skeleton], config: OptimConfig, passed: Optimizer | None, on_cpu: bool
) -> OptimizerNeeds:
    """`skeletons` are those of the model and of what is trained beside it."""
    modules = [each.model for each in skeletons]
    kind = type(passed) if passed else resolve_optimizer(config)[0]
    weights = list(nn.ModuleList(modules).parameters())
    trained = [each for each in weights if each.requires_grad]
    if issubclass(kind, adamw8bit.AdamW8Bit):
        state = {each: adamw8bit.state_bytes(each.shape) for each in trained}
        return OptimizerNeeds(kind.__name__, state, unsharded=_EIGHT_BIT_STEP[on_cpu])

    tracer = Tracer()
    fakes = {each: nn.Parameter(tracer.weight(list(each.shape), each.dtype), each.requires_grad) for each in weights}
    for each in trained:
        fakes[each].grad = tracer.weight(list(each.shape), each.dtype)
    if passed:
        groups = [{**group, "params": [fakes[each] for each in group["params"]]} for group in passed.param_groups]
        taken = inspect.signature(kind).parameters
        optimizer = kind(groups, **{name: value for name, value in passed.defaults.items() if name in taken})
    else:
        model, *extra = copy.deepcopy(modules, {id(each): fake for each, fake in fakes.items()})
        optimizer = build_optimizer(model, config, extra)
    at_once = False
    for group in optimizer.param_groups:
        if not (on_cpu or group.get("fused")) and group.get("foreach", False) is None:
            group["foreach"] = kind is not torch.optim.Adafactor  # torch's default on a GPU.
        at_once |= bool(group.get("foreach"))
    try:
        with tracer:
            modes.use_training_weights(optimizer)
            optimizer.step()
            began = len(tracer.allocations)
            optimizer.step()
    except Exception as error:  # Such as a library's own kernel.
        return OptimizerNeeds(kind.__name__, {each: 8 * each.numel() for each in trained}, failure=first_line(error))

    state = {
        each: sum(leaf.nbytes for leaf in tree_leaves(optimizer.state.get(fakes[each])) if isinstance(leaf, Tensor))
        for each in trained
    }
    temporary = _peak(tracer.allocations[began:])
    if at_once:
        return OptimizerNeeds(kind.__name__, state, per_value=temporary / sum(each.numel() for each in trained))
    if issubclass(kind, Muon):  # A rank orthogonalises whole matrices.
        return OptimizerNeeds(kind.__name__, state, unsharded=temporary * _muon_growth(skeletons))
    return OptimizerNeeds(kind.__name__, state, largest=temporary)


def _muon_growth(skeletons: Sequence[Skeleton]) -> float:
    """Muon takes matrices of one shape together, and the whole model has more of them than its skeleton."""
    traced, real = Counter[torch.Size](), Counter[torch.Size]()
    for skeleton in skeletons:
        for matrix, block in skeleton.block_of().items():
            if matrix.requires_grad and matrix.ndim > 1:
                traced[matrix.shape] += 1
                real[matrix.shape] += skeleton.counts[block]

    def largest_batch(counts: Counter[torch.Size]) -> int:
        sizes = (each.numel() * min(count, max(1, BATCH_ELEMENTS // each.numel())) for each, count in counts.items())
        return max(sizes, default=1)

    return largest_batch(real) / largest_batch(traced)


def _peak(allocations: list[Allocation]) -> int:
    changes = [(each.made, each.size) for each in allocations]
    changes += [(each.freed, -each.size) for each in allocations if each.freed]
    live = peak = 0
    for _, change in sorted(changes):
        live += change
        peak = max(peak, live)
    return peak
