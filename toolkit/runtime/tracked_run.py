"""What a tracker is told of a run."""

from dataclasses import dataclass
from typing import Any, Literal

Outcome = Literal["finished", "stopped", "failed"]


@dataclass
class TrackedRun:
    id: str
    """The same in each launch."""
    project: str
    name: str
    given: set[str]
    """Which of `project` and `name` are settings. A tracker's own environment variable comes before a default."""
    settings: dict[str, Any]
    step: int
    """The one that this launch begins after."""
    outcome: Outcome = "finished"
    """Set before the tracker is finished."""
    is_over: bool = False
    """Set once nothing waits for the tracker any longer."""
