"""The best evaluation so far, which decides what is kept, what is exported and when to stop early."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from toolkit.console import log
from toolkit.core.batches import indexed_length
from toolkit.core.evaluation import Evaluator
from toolkit.errors import UsageError, suggest

if TYPE_CHECKING:
    from toolkit.core.config import TrainConfig

_LOWER = ("loss", "perplexity", "bits_per_byte", "divergence")
_HIGHER = ("accuracy", "f1", "rouge", "bleu", "agreement", "exact_match")


class Best:
    score: float | None
    step: int | None
    stale: int
    """Evaluations since."""

    def __init__(self, config: "TrainConfig", evaluator: Evaluator) -> None:
        self.patience = config.eval.patience
        self.key: str | None = None
        self.sign, self._basis = 1, ""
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
        data = next(data for each, data in evaluator.sets.items() if self.key.startswith(f"eval/{each}/"))
        self._basis = f"{data.summary() if hasattr(data, 'summary') else indexed_length(data)}; {config.eval.max_rows}"

    def update(self, step: int, scores: Mapping[str, float]) -> bool:
        """Take an evaluation into account. Returns whether it is the new best."""
        if self.key is None or self.key not in scores:
            return False
        score = scores[self.key]
        better = math.isfinite(score) and (self.score is None or self.sign * score < self.sign * self.score)
        self.stale = 0 if better else self.stale + 1
        if better:
            self.score, self.step = score, step
        return better

    @property
    def out_of_patience(self) -> bool:
        return 0 < self.patience <= self.stale

    def state_dict(self) -> dict[str, Any]:
        measure = {"key": self.key, "sign": self.sign, "basis": self._basis}
        return {**measure, "score": self.score, "step": self.step, "stale": self.stale}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (state.get("key"), state.get("sign"), state.get("basis")) != (self.key, self.sign, self._basis):
            if self.key and state.get("score") is not None:
                log.warning("The metric or its evaluation set has changed, so the search for the best starts anew.")
            state = {}
        self.score = state.get("score")
        self.step = state.get("step")
        self.stale = state.get("stale", 0)
