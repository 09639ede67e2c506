"""What format 1 read and held out of a corpus."""

from collections.abc import Mapping
from typing import Any

from toolkit.migration.examples import held_size

STREAM_START = 2_000_000  # The tokens that a stream's holdout was a fraction of.


def read_every_file(holdout: Mapping[str, Any] | None) -> bool:
    """Whether these are the holdouts of a format 1 run, which trained on a folder's test files too."""
    return "unconfirmed" in (holdout or {})


def training_tokens(starts: Any, total: int, fraction: float | None) -> int:
    """Where the held-out end of a corpus began: at the nearest document's start, if one was near."""
    held = held_size(total, fraction, of_tokens=True)
    cut = total - held
    return _nearest(starts, cut, max(2, cut - held // 2), cut + held // 2)


def stream_head(starts: Any, total: int, fraction: float | None) -> tuple[int, int]:
    """The size that was asked of a stream's held-out start, and where it ended."""
    size = held_size(total, fraction, of_tokens=True)
    return size, _nearest(starts, size, max(2, size // 2), size * 3 // 2)


def _nearest(starts: Any, wanted: int, low: int, high: int) -> int:
    near = starts[starts.searchsorted(low) : starts.searchsorted(high, "right")]
    return int(near[abs(near - wanted).argmin()]) if len(near) else wanted
