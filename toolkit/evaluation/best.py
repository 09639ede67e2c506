"""The best evaluation so far, which decides what is kept, what is exported and when to stop early."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from toolkit.checkpoint.config import CheckpointConfig
from toolkit.errors import UsageError, suggest
from toolkit.evaluation.benchmark import Benchmark
from toolkit.evaluation.evaluator import Evaluator
from toolkit.files import fingerprint
from toolkit.metric_keys import usual_mode


class Best:
    score: float | None
    loss: float | None
    """Of the same evaluation. It decides between equal scores."""
    step: int | None
    stale: int
    """Evaluations since."""
    _scored_on: str | None

    def __init__(self, checkpoint: CheckpointConfig, evaluator: Evaluator) -> None:
        config = evaluator.config
        self.patience, self._evaluator = config.patience, evaluator
        self.name = None if config.only else checkpoint.best or ("loss" if self.patience else None)
        self.key, self.set, self.mode = self.name, None, checkpoint.best_mode
        if self.name:
            if not evaluator.has_work:
                raise UsageError(
                    "--checkpoint.best and --eval.patience need a validation set. Give one, or for a metric that a "
                    "hook adds, set --eval.every."
                )
            if self.patience and not config.is_regular:
                raise UsageError(
                    "--eval.patience needs evaluations during the run. Set --eval.every or --eval.each_epoch."
                )
            if "/" in self.name and self.name.partition("/")[0] in evaluator.regular:
                self.key = f"eval/{self.name}"
            elif evaluator.regular and not self.name.startswith("eval/"):
                self.key = f"eval/{evaluator.regular[0]}/{self.name}"
            self.set = next((name for name in evaluator.regular if f"{self.key}".startswith(f"eval/{name}/")), None)
            if self.set and isinstance(benchmark := evaluator.sets[self.set], Benchmark):
                self.mode = self.mode or benchmark.mode(f"{self.key}".removeprefix(f"eval/{self.set}/"))
            self.mode = self.mode or usual_mode(self.name)
        self.is_from_hooks = False
        """Whether the metric is not among the task's, so that a hook must add it."""
        self.load_state_dict({})

    def score_in(self, scores: Mapping[str, float]) -> float | None:
        """A hook may have added it under its bare name."""
        found = (float(scores[key]) for key in (self.key, self.name) if key and key in scores)
        return next(found, None)

    def trial_scores(self, step: int, limit: int | None = None) -> dict[str, float]:
        """An evaluation that is not logged."""
        evaluator = self._evaluator
        scores = evaluator.score(evaluator.regular, step, limit)
        if self.is_from_hooks:
            evaluator.hooks.add_trial_scores(scores)
        return evaluator.world.on_main(lambda: scores)

    def check(self, rows: int) -> None:
        """On a few rows, so that a misspelt name does not wait for the first real evaluation."""
        if not self.key:
            return
        scores = self._evaluator.score(self._evaluator.regular, step=0, limit=rows)
        self.is_from_hooks = self.score_in(scores) is None and self._evaluator.hooks.evaluate
        if not self.is_from_hooks:
            self._refuse_unknown(scores)

    def check_hooks(self, step: int, rows: int) -> None:
        """The same for a hook's metric, once the hooks have started. One that has chosen a best is known."""
        if self.step is None or self.is_outdated:
            self._refuse_unknown(self.trial_scores(step, limit=rows))

    def _refuse_unknown(self, scores: Mapping[str, float]) -> None:
        if self.score_in(scores) is None:
            raise UsageError(
                f"--checkpoint.best {self.name} is not among the metrics. {suggest(f'{self.key}', scores)}"
            )
        if not self.mode:
            raise UsageError(f"Which way is better for {self.key}? Say so with --checkpoint.best_mode min or max.")

    @property
    def _sign(self) -> int:
        return -1 if self.mode == "max" else 1

    @cached_property
    def basis(self) -> str:
        """All that the score depends on, besides the weights. Every rank must ask together."""
        if not self.key:
            return ""
        return fingerprint(self.key, self._sign, self._evaluator.basis(self.set) if self.set else None)

    @property
    def is_outdated(self) -> bool:
        """Whether a loaded score measured something else than an evaluation would now."""
        return self.step is not None and self._scored_on != self.basis

    def update(self, step: int, scores: Mapping[str, float]) -> bool:
        """Take an evaluation into account. Returns whether it is the new best."""
        if not self.key:
            return False
        scores = self._evaluator.world.on_main(lambda: scores)  # A hook may have scored there alone.
        if (score := self.score_in(scores)) is None:
            return False
        is_better = math.isfinite(score)
        if is_better and self.score is not None:
            is_better = (self._sign * score, self._loss_in(scores)) < (self._sign * self.score, self.loss)
        if is_better:
            self.step, self.stale = step, 0
            self.rescore(scores)
        else:
            self.stale += 1
        return is_better

    def rescore(self, scores: Mapping[str, float]) -> None:
        """Take the scores that the best weights get today."""
        score = self.score_in(scores)
        self.score = score if score is not None and math.isfinite(score) else None
        self.loss, self._scored_on = self._loss_in(scores), self.basis

    def _loss_in(self, scores: Mapping[str, float]) -> float:
        return scores.get(f"eval/{self.set}/loss", 0.0)  # A benchmark has none.

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self.stale

    def state_dict(self) -> dict[str, Any]:
        found = {"score": self.score, "loss": self.loss, "step": self.step, "stale": self.stale}
        return {"key": self.key, "basis": self._scored_on, **found}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state if self.key else {}
        self.score, self.loss, self.step = state.get("score"), state.get("loss"), state.get("step")
        self.stale, self._scored_on = state.get("stale", 0), state.get("basis")
