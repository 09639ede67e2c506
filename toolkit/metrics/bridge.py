"""Metrics from the `evaluate` library and plain functions, computed once over a whole set's predictions."""

import importlib
import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

from toolkit import liveness
from toolkit.console import log, plural
from toolkit.distributed.once import download_once
from toolkit.errors import UsageError, suggest
from toolkit.metrics.functions import Function, load_function
from toolkit.metrics.metric import Metric
from toolkit.metrics.pattern import AnswerPattern
from toolkit.side_channels import is_device_error

# The keys and indices that lead to a part of a metric's result. None stands for every entry of a list.
_Place = tuple[str | None, ...]
_OPTIONS: dict[str, Any] = {"keep_in_memory": True, "seed": 0}
_TEXTS = ["the cat sat down", "a dog ran off", "one bird flew by"]


class Scored(Metric):
    """`names` are built-in metrics, paths of metric scripts, Hub names or functions. They score `texts`, or classes.

    Each metric is loaded and tried here, so that none can fail for the first time hours into a run.
    """

    in_training = False
    _taken: tuple[str, ...] = ("loss", "answers_unmatched", "references_unmatched")

    def __init__(
        self,
        names: Sequence[str | Callable[..., Any]],
        *,
        texts: bool,
        _pattern: str | None = None,
        _references: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`Answers` gives the pattern that finds the part of a text to compare, and each set's references to try."""
        self.texts = texts
        self._pattern = AnswerPattern(_pattern) if _pattern else None
        real = [text for name, own in (_references or {}).items() for text in self._checked(name, own)]
        self.modules = _load_all(names)
        self.scoring = {name: each.digest for name, each in self.modules.items() if isinstance(each, Function)}
        if _pattern and names:
            self.scoring = {**self.scoring, "pattern": _pattern}
        self._averaged: dict[str, set[_Place]] = {}
        self._keys: dict[tuple[str, _Place], str] = {}
        places = {name: self._try(name, real) for name in self.modules}
        for name in sorted(places, key=lambda name: not _is_built_in(name)):  # These never give way to a script.
            for place in places[name]:
                self._key(name, place)
        self.keys: list[str] = list(dict.fromkeys(self._key(name, place) for name in places for place in places[name]))
        """The names of the scores, the main one first."""

    def measure(self, outputs: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.texts:
            texts = {"input": outputs["inputs"], "prediction": outputs["texts"], "reference": outputs["references"]}
            if self._pattern:
                for side in ("prediction", "reference"):
                    texts[f"{side}_match"] = [self._pattern.find(text) or None for text in texts[side]]
            return texts
        predictions = outputs["predictions"] if "predictions" in outputs else outputs["logits"].argmax(-1)
        rows = {"prediction": predictions.tolist(), "reference": outputs["targets"].tolist()}
        if classes := _count_classes(outputs):
            return {**rows, "classes": classes, "batches": 1}  # Totals are sums, so `compute` divides one by the other.
        return rows

    def compute(self, totals: Mapping[str, Any]) -> Mapping[str, float]:
        classes = round(totals["classes"] / totals["batches"]) if "classes" in totals else None
        scores, columns = dict.fromkeys(self.keys, math.nan), dict(totals)
        if self._pattern:
            found, wanted = totals["prediction_match"], totals["reference_match"]
            columns["prediction"] = [match or "" for match in found]
            columns["reference"] = [match or whole for match, whole in zip(wanted, totals["reference"], strict=True)]
            scores |= {"answers_unmatched": found.count(None), "references_unmatched": wanted.count(None)}
        for name in self.modules:
            try:
                result = self._run(name, columns, classes)
            except Exception as error:  # Someone's script must not cost the steps since the last checkpoint.
                if is_device_error(error) or isinstance(error, liveness.StalledError):
                    raise
                log.warning("--eval.metrics %s failed, so its scores are NaN: %s", name, f"{error!r:.300}")
                continue
            for place, value in _means(result, self._averaged[name]).items():
                scores[self._key(name, place)] = value
        return scores

    def _checked(self, set_name: str, references: Sequence[str]) -> list[str]:
        """The first few, as they are compared."""
        if not self._pattern:
            return list(references[:3])
        matches = [match for match in map(self._pattern.find, references) if match]
        if not matches:
            raise UsageError(
                f"--generate.answer_pattern finds nothing in any reference of the {set_name} set. The first ends in "
                f"{references[0][-80:]!r}. Fix the pattern. What only the model writes must be optional in it, as in "
                "'(?:Answer: )?([A-D])$'."
            )
        if unmatched := len(references) - len(matches):
            log.warning(
                "%s: --generate.answer_pattern finds nothing in %s of %s, which are compared whole.",
                *(set_name, f"{unmatched:,}", plural(len(references), "reference")),
            )
        return matches[:3]

    def _try(self, name: str, real: list[str]) -> list[_Place]:
        """Where a metric's result has numbers, the plain ones first.

        Trials of two sizes tell a list with an entry for each row from one that merely is as long as the set.
        """
        rows: list[Any] = (real * 3)[:3] or (_TEXTS if self.texts else [0, 1, 1])
        kind = "generated texts" if self.texts else "classes"
        small, large = self._trial(name, rows[:2], rows[:2], kind), self._trial(name, rows, rows, kind)
        if real:
            self._trial(name, ["", *rows[1:]], rows, "an empty answer")
        if real and not self._pattern:
            self._trial(name, _TEXTS, rows, f"an answer such as {_TEXTS[0]!r}")
        self._averaged[name] = set(_growing_lists(small, large))
        places = _means(large, self._averaged[name])
        if not places:
            raise UsageError(
                f"--eval.metrics {name} gives no number, only {large!r:.200}. "
                "Make it return a number or a dictionary of numbers, or choose another."
            )
        return sorted(places, key=lambda place: len(place) > 1)

    def _trial(self, name: str, predictions: list[Any], references: list[Any], kind: str) -> Any:
        columns = {"prediction": predictions, "reference": references}
        try:
            return self._run(name, columns | {"input": _TEXTS[: len(references)]} if self.texts else columns)
        except UsageError:
            raise
        except Exception as error:  # Whatever someone's script raises.
            step = "Fix it" if isinstance(self.modules[name], Function) else "Choose another"
            raise UsageError(f"--eval.metrics {name} cannot score {kind}: {error!r:.300}. {step}.") from None

    def _run(self, name: str, columns: Mapping[str, list[Any]], classes: int | None = None) -> Any:
        module = self.modules[name]
        if isinstance(module, Function):
            result = _plain(module(columns))
        else:
            options = {"classes": classes} if name.lower() == "f1" else {}
            result = _plain(self._run_module(module, columns["prediction"], columns["reference"], options))
        return result if isinstance(result, dict) else {"score": result}

    def _run_module(self, module: Any, predictions: list[Any], references: list[Any], options: dict[str, Any]) -> Any:
        features = module.features if isinstance(module.features, list) else [module.features]
        if all((getattr(each["predictions"], "dtype", "") == "string") != self.texts for each in features):
            raise TypeError("it takes predictions of another type")
        if all(hasattr(each["references"], "feature") for each in features):  # It takes several references for each.
            references = [[reference] for reference in references]
        return module.compute(predictions=predictions, references=references, **options)

    def _key(self, name: str, place: _Place) -> str:
        """The name of one number in the log. Where that is taken, the metric's own name goes before it."""
        if (name, place) in self._keys:
            return self._keys[name, place]
        is_function = isinstance(self.modules[name], Function)
        own = name.rpartition(":")[2] if is_function else Path(name).stem
        first, *rest = (part for part in place if part is not None)
        key = "_".join([own if first == "score" else first, *rest])
        taken = {*self._taken, *self._keys.values()}
        if key in taken and not _is_built_in(name):  # Built-in metrics share a key only as two names of one metric.
            if not (is_function and key == own):
                key = f"{own}_{key}"
            if key in taken:
                what = "the function" if is_function else "its script"
                raise UsageError(f"--eval.metrics {name} gives {key}, and so does another metric. Rename {what}.")
        self._keys[name, place] = key
        return key


def _count_classes(outputs: Mapping[str, Any]) -> int | None:
    """The width of the model's logits, if the task tells it."""
    if "logits" not in outputs:
        return outputs.get("logits_width")
    logits = outputs["logits"]
    return 1 if logits.shape == outputs["targets"].shape else logits.shape[-1]


def _plain(result: Any) -> Any:
    """A result with its arrays, tensors and tuples turned into Python's numbers, lists and dictionaries."""
    if hasattr(result, "tolist"):
        result = result.tolist()
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        return {str(key): _plain(value) for key, value in result.items()}
    if isinstance(result, list | tuple):
        return [_plain(value) for value in result]
    return result


def _growing_lists(small: Any, large: Any, place: _Place = ()) -> Iterator[_Place]:
    """The lists that have no fixed length, by the results for two sets of different size."""
    if isinstance(small, dict) and isinstance(large, dict):
        for key in small.keys() & large.keys():
            yield from _growing_lists(small[key], large[key], (*place, key))
    elif isinstance(small, list) and isinstance(large, list):
        grows = len(small) != len(large) or not small
        if grows:
            yield place
        for index, (first, second) in enumerate(zip(small, large, strict=False)):
            yield from _growing_lists(first, second, (*place, None if grows else str(index)))


def _means(result: Any, averaged: set[_Place]) -> dict[_Place, float]:
    """Every number in a result, with the lists at `averaged` reduced to their means."""
    numbers: dict[_Place, list[float]] = defaultdict(list)

    def collect(part: Any, place: _Place) -> None:
        if isinstance(part, Real):
            numbers[place].append(float(part))
        elif isinstance(part, dict):
            for key, value in part.items():
                collect(value, (*place, key))
        elif isinstance(part, list):
            for index, value in enumerate(part):
                collect(value, (*place, None if place in averaged else str(index)))

    collect(result, ())
    return {place: sum(values) / len(values) for place, values in numbers.items()}


def _is_built_in(name: str) -> bool:
    if ":" in name:  # A function, which needs no `evaluate`.
        return False
    from toolkit.metrics.scorers import BUILT_IN

    return name.lower() in BUILT_IN


def _load_all(names: Sequence[str | Callable[..., Any]]) -> dict[str, Any]:
    modules = {}
    for each in names:
        if isinstance(each, str):
            modules[each] = load_function(each) if ":" in each and not Path(each).exists() else _load(each)
            continue
        name = f"{each.__module__}:{getattr(each, '__name__', '')}"
        if name in modules or not name.rpartition(":")[2].isidentifier():
            raise UsageError(f"A metric's function needs a name of its own, and {each!r} has none. Write it with def.")
        modules[name] = Function(name, each)
    return modules


def _load(name: str) -> Any:
    try:
        import evaluate  # It takes seconds.
    except ImportError as error:
        raise UsageError(f"--eval.metrics {name} needs {error.name}. Run: pip install evaluate") from None

    from toolkit.metrics.scorers import BUILT_IN

    if _is_built_in(name):
        return BUILT_IN[name.lower()](**_OPTIONS)
    hint = suggest(name, BUILT_IN)
    if name.endswith(".py") and not Path(name).is_file():
        raise UsageError(f"--eval.metrics {name} does not exist. Check the path.")
    evaluate.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    try:
        if Path(name).exists():
            return evaluate.load(name, **_OPTIONS)
        return download_once(["metric", name], lambda _: evaluate.load(name, **_OPTIONS), _class_of, _from_cache)
    except Exception as error:  # A script's own errors, or the network's.
        raise UsageError(f"--eval.metrics {name} is not built in, and does not load: {error!s:.200} {hint}") from None


def _class_of(metric: Any) -> tuple[str, str]:
    """The module's name has the digest of its script."""
    return type(metric).__module__, type(metric).__name__


def _from_cache(names: tuple[str, str]) -> Any:
    """A metric whose script another process has downloaded. None if this host lacks it."""
    import evaluate

    evaluate.loading.init_dynamic_modules()
    importlib.invalidate_caches()
    try:
        metric = getattr(importlib.import_module(names[0]), names[1])(**_OPTIONS)
    except (ImportError, AttributeError, SyntaxError):  # It may also be in the midst of being copied.
        sys.modules.pop(names[0], None)
        return None
    metric.download_and_prepare()
    return metric
