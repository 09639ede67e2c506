"""What training data tells a run of where it came from."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from toolkit.access import Access
from toolkit.console import log
from toolkit.data.holdout import Holdouts
from toolkit.data.text.shard_marks import DECISION, ShardMarks
from toolkit.errors import some
from toolkit.loader.data import DATA_BEGAN, Earlier
from toolkit.loader.order import Cursor


@dataclass
class Origin:
    holdouts: Holdouts
    access: Access
    cache: Path
    tokenizer: dict[str, Any] | None = None
    """The one that was learnt from it."""
    again: Callable[..., Any] | None = None
    """Prepares the same sources with other stored holdouts."""
    misread: Callable[[], Any] | None = None
    """Where a corpus is cut as a stored run cut it and now gives other tokens, gives the rows as they were then."""
    shards: ShardMarks | None = None
    """Of a stream."""
    carry_on: Callable[[Earlier], Cursor] = field(init=False)
    """The data's own `cursor_after`."""
    began_after: int = 0
    """The step after which the run came to have this data."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A loader worker has no use for it.

    def changes(self, decisions: dict[str, Any]) -> list[str]:
        """What differs from a stored run's data, beyond what the data's identity shows."""
        changed = self.shards.changed(decisions) if self.shards else []
        return [f"{some(changed)} {'has' if len(changed) == 1 else 'have'} changed"] if changed else []

    def cursor_after(self, earlier: Earlier) -> Cursor:
        return self.carry_on(earlier)

    def decide(self, before: dict[str, Any], other_data: bool) -> dict[str, Any]:
        """What the run stores from now on, given what was stored for its weights."""
        if (self.tokenizer or {}).get("saw held-out text") and self.holdouts.wanted:
            log.warning("This run's tokenizer was learnt from its held-out text too, which inflates its scores.")
        holdout = self.holdouts.decide(before.get("holdout", {}), other_data)
        self.began_after = before.get(DATA_BEGAN, 0)
        decisions = {**before, "holdout": holdout}
        if self.tokenizer:
            decisions["tokenizer"] = self.tokenizer
        if self.shards:
            decisions[DECISION] = self.shards.marks
        return decisions
