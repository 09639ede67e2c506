"""The best evaluation so far, which decides what is kept, what is exported and when to stop early."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from toolkit.errors import UsageError, suggest
from toolkit.evaluation.evaluator import Evaluator
from toolkit.files import fingerprint

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig

_LOWER = ("loss", "perplexity", "bits_per_byte", "divergence")
_HIGHER = ("accuracy", "f1", "rouge", "bleu", "agreement", "exact_match")


class Best:
    score: float | None
    loss: float | None
    """Of the same evaluation. It decides between equal scores."""
    step: int | None
    stale: int
    """Evaluations since."""

    def __init__(self, config: "TrainConfig", evaluator: Evaluator) -> None:
        self.patience, self._evaluator = config.eval.patience, evaluator
        self.key: str | None = None
        self.sign, self.set = 1, ""
        self.load_state_dict({})
        name = config.checkpoint.best or ("loss" if self.patience else None)
        if name is None or config.eval.only:
            return
        if not evaluator.regular:
            raise UsageError("--checkpoint.best and --eval.patience need a validation set. Give one.")
        if self.patience and not (config.eval.every or config.eval.each_epoch):
            raise UsageError("--eval.patience needs evaluations during the run. Set --eval.every or --eval.each_epoch.")
        self.key = name if name.startswith("eval/") else f"eval/{evaluator.regular[0]}/{name}"
        # A few rows tell which metrics there will be, so that a misspelt name does not wait for the first evaluation.
        known = evaluator.score(evaluator.regular, limit=config.batch_size)
        if self.key not in known:
            raise UsageError(f"--checkpoint.best {name} is not among the metrics. {suggest(self.key, known)}")
        metric = self.key.rpartition("/")[2].lower()
        usual = "min" if metric.endswith(_LOWER) else "max" if any(word in metric for word in _HIGHER) else None
        if not (mode := config.checkpoint.best_mode or usual):
            raise UsageError(f"Which way is better for {self.key}? Say so with --checkpoint.best_mode min or max.")
        self.sign = 1 if mode == "min" else -1
        self.set = next(each for each in evaluator.sets if self.key.startswith(f"eval/{each}/"))

    @cached_property
    def basis(self) -> str:
        """All that the score depends on, besides the weights. Every rank must ask together."""
        return fingerprint(self.key, self.sign, self._evaluator.basis(self.set)) if self.key else ""

    def update(self, step: int, scores: Mapping[str, float]) -> bool:
        """Take an evaluation into account. Returns whether it is the new best."""
        if self.key is None or self.key not in scores:
            return False
        score, loss = scores[self.key], scores[f"eval/{self.set}/loss"]
        better = math.isfinite(score)
        if better and self.score is not None:
            better = (self.sign * score, loss) < (self.sign * self.score, self.loss)
        self.stale = 0 if better else self.stale + 1
        if better:
            self.score, self.loss, self.step = score, loss, step
        return better

    def rescored(self, state: Mapping[str, Any], scores: Mapping[str, float]) -> dict[str, Any]:
        """A saved state, with the scores that its best weights get today."""
        score = scores[self.key or ""]
        return {**state, "score": score if math.isfinite(score) else None, "loss": scores[f"eval/{self.set}/loss"]}

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self.stale

    def state_dict(self) -> dict[str, Any]:
        found = {"score": self.score, "loss": self.loss, "step": self.step, "stale": self.stale}
        return {"key": self.key, "basis": self.basis, **found}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        state = state if self.key else {}
        self.score, self.loss, self.step = state.get("score"), state.get("loss"), state.get("step")
        self.stale = state.get("stale", 0)
