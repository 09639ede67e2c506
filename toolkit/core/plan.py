"""How many rows each step takes, and how many steps the run has."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from toolkit.core.order import Cursor
from toolkit.errors import UsageError
from toolkit.settings import Settings, setting

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig


@dataclass
class RampConfig(Settings):
    start: int | None = setting(None, minimum=1)
    """Rows in the first steps, growing to batch_size. Unset: no ramp."""
    increment: int = setting(1, minimum=1)
    """Rows added each time."""
    every: int = setting(1, minimum=1)
    """Steps between increments."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._need(self.start is not None, "--ramp.start", "increment", "every")


class Plan:
    """`length` is the rows in a pass over the data, where that is known; `endless` data has no passes."""

    def __init__(self, config: "TrainConfig", length: int | None, endless: bool) -> None:
        self.config, self.length = config, length
        self.epochs = config.epochs or (None if config.max_steps else 1)
        if endless and self.epochs and not config.steps_per_epoch:
            raise UsageError(
                "Weighted sources cycle without end, so they have no epochs. Give the run's length as --max_steps "
                "alone, or say what an epoch is with --steps_per_epoch."
            )

    def batch_size(self, step: int) -> int:
        ramp, full = self.config.ramp, self.config.batch_size
        return min(full, ramp.start + ramp.increment * ((step - 1) // ramp.every)) if ramp.start else full

    def rows_until(self, last: int) -> int:
        """Rows in steps 1 to `last`, were no batch short."""
        step = rows = 0
        while step < last and self.batch_size(step + 1) < self.config.batch_size:
            steps = min(self.config.ramp.every, last - step)
            rows, step = rows + steps * self.batch_size(step + 1), step + steps
        return rows + (last - step) * self.config.batch_size

    def epochs_done(self, step: int, cursor: Cursor) -> int:
        return step // self.config.steps_per_epoch if self.config.steps_per_epoch else cursor["epoch"]

    def starts_epoch(self, step: int, cursor: Cursor) -> bool:
        """Whether the step after `step` is an epoch's first."""
        return not (step % self.config.steps_per_epoch if self.config.steps_per_epoch else cursor["offset"])

    def is_over(self, step: int, cursor: Cursor) -> bool:
        return not self.falls_short(step, cursor) or cursor.get("dry", False)

    def falls_short(self, step: int, cursor: Cursor) -> bool:
        """Whether the run has reached neither of its lengths."""
        out_of_steps = self.config.max_steps is not None and step >= self.config.max_steps
        out_of_epochs = self.epochs is not None and self.epochs_done(step, cursor) >= self.epochs
        return not (out_of_steps or out_of_epochs)

    def last_step(self, step: int, cursor: Cursor) -> int | None:
        """The step that the run will end with, seen from here, if that can be known."""
        limits = [self.config.max_steps]
        if self.epochs and self.config.steps_per_epoch:
            limits.append(self.epochs * self.config.steps_per_epoch)
        elif self.epochs and self.length:
            epoch, offset, full = cursor["epoch"], cursor["offset"], self.config.batch_size
            while epoch < self.epochs and self.batch_size(step + 1) < full:
                step += 1
                offset += self.batch_size(step)
                epoch, offset = (epoch + 1, 0) if offset >= self.length else (epoch, offset)
            if epoch < self.epochs:
                step += -((offset - self.length) // full) + (self.epochs - epoch - 1) * -(-self.length // full)
            limits.append(step)
        return min((limit for limit in limits if limit is not None), default=None)
