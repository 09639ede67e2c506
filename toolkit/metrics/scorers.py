"""The built-in `evaluate` metrics, which work offline."""

import re
import unicodedata
from collections import Counter
from statistics import fmean
from typing import Any

import datasets
import evaluate

from toolkit.errors import import_extra


class _Scorer(evaluate.Metric):
    dtype = "string"

    def _info(self) -> Any:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value(self.dtype)))
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)


class _AnyScript:
    """rouge-score sees only a-z and digits, and would score other scripts 0. Han, kana and Thai count by the letter."""

    def tokenize(self, text: str) -> list[str]:
        unspaced = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
        spaced = "".join(" " if unicodedata.category(letter)[0] in "PSZ" else letter for letter in text.casefold())
        return re.findall(rf"[{unspaced}]|[^\s{unspaced}]+", spaced)


class Rouge(_Scorer):
    """The mean F-measures of rouge-score, with stemming."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        kinds = ["rougeL", "rouge1", "rouge2"]
        letters = [letter.isascii() for reference in references for letter in reference if letter.isalpha()]
        words = None if 2 * sum(letters) >= len(letters) else _AnyScript()
        scorer = import_extra("rouge_score.rouge_scorer", "metrics", "ROUGE").RougeScorer(kinds, True, tokenizer=words)
        scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
        return {kind: fmean(score[kind].fmeasure for score in scores) for kind in kinds}


class Bleu(_Scorer):
    """sacreBLEU's corpus score, from 0 to 100."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"bleu": import_extra("sacrebleu", "metrics", "BLEU").corpus_bleu(predictions, [references]).score}


class ExactMatch(_Scorer):
    """The share of predictions that equal their reference, apart from space at the ends."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"exact_match": fmean(a.strip() == b.strip() for a, b in zip(predictions, references, strict=True))}


class Accuracy(_Scorer):
    """The share of predictions that equal their reference."""

    dtype = "int64"

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        return {"accuracy": fmean(a == b for a, b in zip(predictions, references, strict=True))}


class F1(_Scorer):
    """The mean F1 of the classes that occur (macro F1)."""

    dtype = "int64"

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        hits = Counter(a for a, b in zip(predictions, references, strict=True) if a == b)
        return {"f1": fmean(2 * hits[label] / seen for label, seen in Counter([*predictions, *references]).items())}


BUILT_IN = {"rouge": Rouge, "bleu": Bleu, "sacrebleu": Bleu, "exact_match": ExactMatch, "accuracy": Accuracy, "f1": F1}
