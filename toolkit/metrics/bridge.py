"""Metrics from the `evaluate` library, computed once over a whole set's predictions."""

from collections.abc import Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from toolkit.errors import UsageError, suggest
from toolkit.metrics.metric import Metric


class Scored(Metric):
    """`names` are built-in metrics, paths of metric scripts, or Hub names. They score generated `texts`, or classes.

    Each is loaded and tried here, so that none can fail for the first time hours into a run.
    """

    in_training = False

    def __init__(self, names: Sequence[str], *, texts: bool) -> None:
        self.texts, self.modules = texts, {name: _load(name) for name in names}
        trial = ["the cat sat down", "a dog ran off"] if texts else [0, 1]
        self.keys: list[str] = []
        """The names of the scores, the main one first."""
        for name in names:
            try:
                self.keys += self._score(name, trial, trial)
            except UsageError:
                raise
            except Exception as error:  # Whatever someone's script raises.
                kind = "generated texts" if texts else "classes"
                raise UsageError(
                    f"--eval.metrics {name} cannot score {kind}: {error!r:.300}. Choose another."
                ) from None

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.texts:
            return {"input": outputs["inputs"], "prediction": outputs["texts"], "reference": outputs["references"]}
        return {"prediction": outputs["predictions"].tolist(), "reference": outputs["targets"].tolist()}

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        scores = [self._score(name, totals["prediction"], totals["reference"]) for name in self.modules]
        return {key: value for each in scores for key, value in each.items()}

    def _score(self, name: str, predictions: list[Any], references: list[Any]) -> dict[str, float]:
        module = self.modules[name]
        features = module.features if isinstance(module.features, list) else [module.features]
        if all((getattr(each["predictions"], "dtype", "") == "string") != self.texts for each in features):
            raise TypeError("it takes predictions of another type")
        if all(hasattr(each["references"], "feature") for each in features):  # It takes several references for each.
            references = [[reference] for reference in references]
        scores = module.compute(predictions=predictions, references=references)
        own = Path(name).stem
        return {
            own if key == "score" else key: float(value) for key, value in scores.items() if isinstance(value, Real)
        }


def _load(name: str) -> Any:
    import evaluate  # It takes seconds.

    from toolkit.metrics.scorers import BUILT_IN

    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()](keep_in_memory=True, seed=0)
    hint = suggest(name, BUILT_IN)
    if name.endswith(".py") and not Path(name).is_file():
        raise UsageError(f"--eval.metrics {name} does not exist. Check the path.")
    try:
        return evaluate.load(name, keep_in_memory=True, seed=0)
    except Exception as error:  # A script's own errors, or the network's.
        raise UsageError(f"--eval.metrics {name} is not built in, and does not load: {error!s:.200} {hint}") from None
