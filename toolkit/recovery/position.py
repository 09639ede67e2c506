"""Where a run stands."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from toolkit.evaluation.best import Best
from toolkit.loader.loader import Loader
from toolkit.loader.token_counts import tokens_per_row
from toolkit.optim import Schedules


class RunPosition:
    """The step, the epoch and whether the run has finished. It is read off the parts that move."""

    def __init__(
        self,
        loader: Loader,
        schedules: Schedules,
        best: Best,
        ends_with_best: bool,
        count_tokens: Callable[[Any], int] | None,
    ) -> None:
        self._plan, self._loader, self._schedules, self._best = loader.plan, loader, schedules, best
        self._ends_with_best, self._count_tokens = ends_with_best, count_tokens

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
        """Under a budget of tokens it is an estimate, which becomes exact towards the end."""
        return min(filter(None, (self._schedules.total, self._last_step_by_tokens())), default=None)

    def _last_step_by_tokens(self) -> int | None:
        tokens = self._schedules.tokens
        if not tokens.limit:
            return None
        if tokens.is_spent:
            return self.step
        per_row = self._tokens_per_row or tokens.spent / max(1, self._plan.rows_until(self.step))
        return self._plan.step_after(self.step, (tokens.limit - tokens.spent) / per_row) if per_row else None

    @cached_property
    def _tokens_per_row(self) -> float | None:
        return tokens_per_row(self._loader, self._count_tokens)

    @property
    def reached_its_length(self) -> bool:
        return self._plan.is_reached(self.step, self._loader.cursor) or self._schedules.tokens.is_spent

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
        if self._schedules.tokens.is_passed:
            return f"--max_tokens {self._schedules.tokens.limit}"
        epochs_begun = self.epoch if self.starts_epoch else self.epoch + 1
        if plan.epochs and epochs_begun > plan.epochs:
            return f"--epochs {plan.epochs}"
        return None
