"""Where a run stands."""

from toolkit.evaluation.best import Best
from toolkit.loader.loader import Loader
from toolkit.optim import Schedules


class RunPosition:
    """The step, the epoch and whether the run has finished. It is read off the parts that move."""

    def __init__(self, loader: Loader, schedules: Schedules, best: Best, ends_with_best: bool) -> None:
        self._plan, self._loader, self._schedules, self._best = loader.plan, loader, schedules, best
        self._ends_with_best = ends_with_best

    @property
    def step(self) -> int:
        return self._loader.step

    @property
    def updates(self) -> int:
        return self._schedules.updates

    @property
    def epoch(self) -> int:
        return self._plan.epochs_done(self.step, self._loader.cursor)

    @property
    def starts_epoch(self) -> bool:
        """Whether the next step is an epoch's first."""
        return self._plan.starts_epoch(self.step, self._loader.cursor)

    @property
    def last_step(self) -> int | None:
        return self._schedules.total or None

    @property
    def reached_its_length(self) -> bool:
        return self._plan.is_reached(self.step, self._loader.cursor)

    @property
    def finished(self) -> bool:
        return self.reached_its_length or self._loader.is_exhausted or self._best.out_of_patience

    @property
    def export_step(self) -> int:
        if self._ends_with_best and self._best.step:
            return self._best.step
        return self.step

    def passed_length(self) -> str | None:
        """The flag whose length the run is already beyond, if any."""
        plan = self._plan
        if plan.max_steps is not None and self.step > plan.max_steps:
            return f"--max_steps {plan.max_steps}"
        epochs_begun = self.epoch if self.starts_epoch else self.epoch + 1
        if plan.epochs and epochs_begun > plan.epochs:
            return f"--epochs {plan.epochs}"
        return None
