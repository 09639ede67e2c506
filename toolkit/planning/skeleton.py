"""A model with at most three of each kind of block: the first, the last, and one that stands for all between."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import nn

from toolkit.distributed.blocks import LeftOut, blocks
from toolkit.model_info import infos_within


@dataclass
class Relay:
    """The output of the block that ran last."""

    output: Any = None

    def hand_on(self, *args: Any, **kwargs: Any) -> Any:
        """For a block that is left out, whatever form that output has."""
        return self.output


@dataclass
class Skeleton:
    model: nn.Module
    counts: dict[nn.Module, int]
    """For each block that is left, how many it stands for."""
    relay: Relay

    def block_of(self) -> dict[nn.Parameter, nn.Module]:
        return {parameter: block for block in self.counts for parameter in block.parameters()}


def shorten(model: nn.Module) -> Skeleton:
    """In place."""
    for info in infos_within(model).values():
        info.sources.clear()
    found = blocks(model)
    inner = {module for block in found for module in block.modules() if module is not block}
    counts, relay = {block: 1 for block in found if block not in inner}, Relay()
    for stack in [module for module in model.modules() if isinstance(module, nn.ModuleList | nn.Sequential)]:
        places = defaultdict(list)
        for place, block in enumerate(stack):
            if block in counts:
                places[_kind(block)].append(place)
        for alike in places.values():
            for place in alike[2:-1]:
                counts[stack[alike[1]]] += counts.pop(stack[place])
                stack[place] = LeftOut(stack[alike[1]], relay.hand_on)
    return Skeleton(model, counts, relay)


def _kind(block: nn.Module) -> tuple[Any, ...]:
    weights = [(name, each.shape, each.dtype, each.requires_grad) for name, each in block.named_parameters()]
    return (type(block), *weights, *(value for value in vars(block).values() if isinstance(value, str)))
