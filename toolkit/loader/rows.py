"""What the loader hands to the loop."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from toolkit.loader.order import Cursor


class Row(NamedTuple):
    """A row of the data, not yet collated."""

    place: int
    """Its number among the step's rows, over all ranks; in an evaluation, among the set's. No split changes it."""
    data: Any


@dataclass(frozen=True)
class MicroBatch:
    places: Sequence[int]
    """Of each of its rows."""
    batch: Any
    weight: float = 0.0
    repeat: int = 0
    """How many earlier micro-batches of the step begin at the same place, as those of one prompt's samples may."""

    @classmethod
    def filler(cls, batch: Any) -> "MicroBatch":
        """For a pass that only keeps this rank in step with the others."""
        return cls([-1], batch)

    @property
    def key(self) -> tuple[int, ...]:
        """What its randomness is derived from, beside the seed and the step."""
        return (self.places[0], self.repeat) if self.repeat else (self.places[0],)


class Dealt(NamedTuple):
    """One rank's part of a step, before it is loaded. An item is a row, or where the data is indexed its index."""

    step: int
    size: int
    """The step's rows, over all ranks."""
    items: Mapping[int, Any]
    """By their places. Of an iterable they are this rank's; of indexed data, the whole step's."""
    spares: Sequence[Any]
    """Items of the step from which a filler can be made."""
    cursor: Cursor
    """Where the data stands after the step."""


@dataclass(frozen=True)
class Share:
    """One rank's part of a step, loaded: as `micro_batches`, or as `rows` where they are collated later."""

    dealt: Dealt
    micro_batches: list[MicroBatch]
    rows: list[Row]
    passes: int
    """The most micro-batches that any rank has."""
    indices: Mapping[int, int]
    """By its place, each row's index in the data. Empty for an iterable."""

    @property
    def step(self) -> int:
        return self.dealt.step

    def after(self, earlier: int) -> "Share":
        """With places that count so many earlier rows too."""
        micro_batches = [replace(each, places=[earlier + at for at in each.places]) for each in self.micro_batches]
        rows = [Row(earlier + row.place, row.data) for row in self.rows]
        return replace(self, micro_batches=micro_batches, rows=rows)
