"""Say where a step stopped being finite."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from toolkit.core.engine import Engine
from toolkit.distributed.pieces import local
from toolkit.errors import some
from toolkit.loader.rows import MicroBatch

SHOWN = 8


def locate(engine: Engine, losses: Sequence[tuple[MicroBatch, Tensor]], indices: Mapping[int, int]) -> str:
    """The rows and parameters involved, over all ranks. Every rank calls this, before the gradients are cleared.

    `indices` has this rank's rows in the data by their places, where the data is indexed.
    """
    own_rows = [
        (place, indices.get(place, place), _is_finite(loss))
        for micro_batch, loss in losses
        for place in micro_batch.places
    ]
    names = engine.trained.parameter_names()
    own_names = [name for each, name in names.items() if each.grad is not None and not _is_finite(each.grad)]
    return engine.world.combine((own_rows, own_names, bool(indices)), _describe)


def _describe(ranks: Sequence[tuple[list[tuple[int, int, bool]], list[str], bool]]) -> str:
    rows = sorted({row for rows, _, _ in ranks for row in rows})
    kind = "rows" if any(is_indexed for _, _, is_indexed in ranks) else "this step's rows"
    if bad := [str(row) for _, row, is_finite in rows if not is_finite]:
        where = f"the loss of {kind} {some(bad, SHOWN)}"
    else:
        where = f"a finite loss on {kind} {some([str(row) for _, row, _ in rows], SHOWN)}"
    if parameters := list(dict.fromkeys(name for _, names, _ in ranks for name in names)):
        where += f"; the gradient of {some(parameters, SHOWN)}"
    return where


def _is_finite(tensor: Tensor) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else local(tensor)
    return bool(values.isfinite().all())
