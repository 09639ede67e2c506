"""Run a recipe up to its last step, which spares a benchmark the final checkpoint and the export."""

import runpy
import sys
from contextlib import suppress

from toolkit import Hook, RecipeConfig, Trainer
from toolkit.devices import synchronize


class Enough(BaseException):
    """Not an Exception, which the recipe would report as a failure."""


class LeaveEarly(Hook):
    def on_step_start(self, trainer: Trainer) -> None:
        if trainer.step + 1 == trainer.last_step:
            raise Enough

    def on_log(self, trainer: Trainer, metrics: dict[str, float]) -> None:
        synchronize(trainer.engine.device)  # The step is timed by the line that comes next.


if __name__ == "__main__":
    RecipeConfig.monitors = lambda config: [LeaveEarly()]
    del sys.argv[0]
    with suppress(Enough):
        runpy.run_path(sys.argv[0], run_name="__main__")
