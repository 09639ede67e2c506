"""How many rows each step takes, and how many steps the run has."""

import math
from dataclasses import dataclass, field

from toolkit.errors import UsageError
from toolkit.loader.order import Cursor
from toolkit.settings import Settings, setting


@dataclass
class RampConfig(Settings):
    """A batch that starts small and grows to --batch_size."""

    start: int | None = setting(None, minimum=1)
    """Rows in the first steps, growing to batch_size. Unset: no ramp."""
    increment: int = setting(1, minimum=1)
    """Rows added each time."""
    every: int = setting(1, minimum=1)
    """Steps between increments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.start is not None, "--ramp.start", "increment", "every")


@dataclass
class Plan:
    full_batch_size: int
    ramp: RampConfig = field(default_factory=RampConfig)
    max_steps: int | None = None
    epochs: int | None = 1
    steps_per_epoch: int | None = None
    length: int | None = None
    """The rows in a pass over the data, where that is known."""

    def refuse_endless_epochs(self) -> None:
        """For data that has no end."""
        if self.epochs and not self.steps_per_epoch:
            raise UsageError(
                "Weighted sources cycle without end, so they have no epochs. Give the run's length as --max_steps "
                "or --max_tokens alone, or say what an epoch is with --steps_per_epoch."
            )

    def batch_size(self, step: int) -> int:
        if not self.ramp.start:
            return self.full_batch_size
        increments = (step - 1) // self.ramp.every
        return min(self.full_batch_size, self.ramp.start + self.ramp.increment * increments)

    def rows_until(self, last: int) -> int:
        """Rows in steps 1 to `last`, were no batch short."""
        step = rows = 0
        while step < last and self.batch_size(step + 1) < self.full_batch_size:
            steps = min(self.ramp.every, last - step)
            rows += steps * self.batch_size(step + 1)
            step += steps
        return rows + (last - step) * self.full_batch_size

    def step_after(self, step: int, rows: float) -> int:
        """The step that completes so many more rows after `step`, were no batch short."""
        while rows > 0 and (size := self.batch_size(step + 1)) < self.full_batch_size:
            steps = min(self.ramp.every - step % self.ramp.every, math.ceil(rows / size))
            step, rows = step + steps, rows - steps * size
        return step + max(0, math.ceil(rows / self.full_batch_size))

    def epochs_done(self, step: int, cursor: Cursor) -> int:
        return step // self.steps_per_epoch if self.steps_per_epoch else cursor["epoch"]

    def starts_epoch(self, step: int, cursor: Cursor) -> bool:
        """Whether the step after `step` is an epoch's first."""
        if self.steps_per_epoch:
            return step % self.steps_per_epoch == 0
        return cursor["offset"] == 0

    def is_reached(self, step: int, cursor: Cursor) -> bool:
        """Whether the run has reached one of its lengths."""
        out_of_steps = self.max_steps is not None and step >= self.max_steps
        out_of_epochs = self.epochs is not None and self.epochs_done(step, cursor) >= self.epochs
        return out_of_steps or out_of_epochs

    def last_step(self, step: int, cursor: Cursor) -> int | None:
        """The step that the run will end with, seen from here, if that can be known."""
        limits = [self.max_steps] if self.max_steps else []
        if self.epochs and self.steps_per_epoch:
            limits.append(self.epochs * self.steps_per_epoch)
        elif self.epochs and self.length:
            limits.append(self._end_of_epochs(self.epochs, self.length, step, cursor))
        return min(limits, default=None)

    def _end_of_epochs(self, epochs: int, length: int, step: int, cursor: Cursor) -> int:
        epoch, offset = cursor["epoch"], cursor["offset"]
        while epoch < epochs and self.batch_size(step + 1) < self.full_batch_size:
            step += 1
            offset += self.batch_size(step)
            if offset >= length:
                epoch, offset = epoch + 1, 0
        if epoch >= epochs:
            return step
        rest_of_this_epoch = math.ceil((length - offset) / self.full_batch_size)
        return step + rest_of_this_epoch + (epochs - epoch - 1) * math.ceil(length / self.full_batch_size)
