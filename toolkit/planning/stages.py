"""What each process of a pipeline holds."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from toolkit.distributed.blocks import blocks
from toolkit.distributed.cuts import Cuts
from toolkit.distributed.layout import Sizes
from toolkit.models.lm.staging import cuts_by_cost


class Part(NamedTuple):
    """Of the trained model. By default, all of it."""

    blocks: float = 1.0
    """Their share."""
    is_first: bool = True
    is_last: bool = True
    in_flight: float = 1.0
    """The passes whose activations it keeps at once."""
    buffers: int = 0
    """Of one pass's states or their gradient, for the whole step."""


def even_cuts(model: Any, sizes: Sizes) -> Cuts:
    """Those of a run, but unchecked."""
    return cuts_by_cost(model, blocks(model.get_decoder()) or blocks(model), sizes.stages)


def parts(cuts: Cuts, sizes: Sizes, passes: int) -> Iterator[Part]:
    ranks = sizes.pipeline
    for rank in range(ranks):
        stages = cuts.stages_of(rank, ranks)
        share = sum(len(cuts.blocks_of(stage)) for stage in stages) / cuts.borders[-1]
        received = sum((stage > 0) + (stage < cuts.count - 1) for stage in stages)
        if len(stages) == 1:
            in_flight: float = min(passes, ranks - rank)
        else:  # It also keeps what it has sent.
            in_flight, received = min(passes, (3 * ranks - 2 * rank - 1) / 2), 2 * received
        yield Part(share, rank == 0, rank == ranks - 1, in_flight, received * max(passes, ranks))
