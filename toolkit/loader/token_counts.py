"""How many tokens a row has on average, to tell in advance how long a run of so many tokens is."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from toolkit.errors import UsageError
from toolkit.loader.loader import Loader
from toolkit.loader.order import Epochs

_SAMPLE = 256  # Rows.


def tokens_per_row(loader: Loader, count: Callable[[Any], int] | None) -> float | None:
    """None where only training will tell. `count` gives a batch's tokens, and is refused if it counts padding.

    There is no `count` for a task that prepares its steps.
    """
    if not (loader.length and count):
        return loader.info.seq_len
    splitter = replace(loader.splitter, collates=True)
    order = loader.info.row_order(0, shuffle=True) or Epochs(loader.length, 0, shuffle=True)
    indices = order.take(loader.start, 2 if loader.info.seq_len else _SAMPLE, loader.step + 1)[0].tolist()

    def tokens(*places: int) -> int:
        """A row that is drawn at random, such as a crop, is the same wherever it has the same place."""
        return count(splitter.load([indices[place] for place in places], places=places))

    try:
        sizes = sorted((tokens(place), place) for place in range(len(indices)))
        (fewest, shortest), (most, longest) = sizes[0], sizes[-1]
        together = tokens(shortest, longest)
    except Exception:  # A hook may complete the batches. Any other fault is for the first step to report.
        return None
    if together != fewest + most:
        raise UsageError(
            f"--max_tokens needs a count of tokens that ignores padding, but rows of {fewest} and {most} tokens count "
            f"as {together} together. Add an attention_mask to the batch, or give the Task a tokens()."
        )
    return loader.info.seq_len or math.fsum(size for size, _ in sizes) / len(sizes)
