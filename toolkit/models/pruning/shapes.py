"""The numbers of layers and neurons that give a student its size."""

import math
from typing import Literal, NamedTuple

import numpy as np

from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.models.pruning.cutting import Cutter

Prune = Literal["auto", "width", "depth"]

MOST_SHAPES = 4
_LEAST_WIDTH = 1 / 16  # Of the teacher's. `auto` tries no narrower MLP.
_SHORTFALL = 0.98  # Of the size. A third of 6 layers is 2, also when it is written 0.34.


class Shape(NamedTuple):
    depth: int
    width: int | None
    """None keeps every neuron."""


def shapes_of_size(cutter: Cutter, size: float, prune: Prune) -> list[Shape]:
    """The deepest first."""
    if cutter.width is None or prune == "depth":
        depth = max(1, round(size * len(cutter.layers(cutter.whole))))
        if depth < cutter.depth:
            depth = max(depth, len(cutter.fixed_layers))
        if prune != "depth":
            log.warning("Only the layers of %s can be cut, and not its MLP neurons.", type(cutter.whole).__name__)
        return [Shape(depth, None)]
    whole = cutter.width

    def width_at(depth: int) -> float:
        return whole * (1 - (1 - size * cutter.depth / depth) / cutter.neuron_share)

    if prune == "width":
        if width_at(cutter.depth) < 1:
            raise UsageError(
                f"--student.size {size} cannot be reached by width: with no neurons at all, the layers keep "
                f"{1 - cutter.neuron_share:.2f} of their parameters. Raise it, or use --student.prune auto."
            )
        return [Shape(cutter.depth, _rounded(width_at(cutter.depth), whole))]
    deep_enough = range(cutter.depth, math.ceil(_SHORTFALL * size * cutter.depth) - 1, -1)
    fitting = [depth for depth in deep_enough if width_at(depth) >= _LEAST_WIDTH * whole]
    if not fitting:  # The size lies between what two depths can reach, or below one layer.
        depth = math.ceil(size * cutter.depth)
        return [Shape(depth, _rounded(max(width_at(depth), _LEAST_WIDTH * whole), whole))]
    depths = np.linspace(fitting[0], fitting[-1], min(MOST_SHAPES, len(fitting))).round().astype(int).tolist()
    return [Shape(depth, _rounded(width_at(depth), whole)) for depth in depths]


def _rounded(width: float, whole: int) -> int | None:
    """To a multiple of a power of two, which matrix products and tensor parallel like. It moves by under 1%."""
    step = min(128, 2 ** max(0, math.floor(math.log2(whole / 64))))
    width = max(step, step * round(width / step))
    return width if width < whole else None
