"""The built-in `evaluate` metrics, which work offline."""

import re
import unicodedata
from collections import Counter
from statistics import fmean
from typing import Any

import datasets
import evaluate

from toolkit.errors import import_extra

# The scripts that put no spaces between words.
_HAN = "\u3005-\u3007\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_OTHER_UNSPACED = (
    "\u0e00-\u0fff"  # Thai, Lao, Tibetan
    "\u1000-\u109f\ua9e0-\ua9ff\uaa60-\uaa7f"  # Burmese
    "\u1780-\u17ff"  # Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa80-\uaadf"  # The Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9df"  # Balinese, Javanese
    "\u3041-\u30fa\u30fc-\u30ff\u31f0-\u31ff\uff66-\uff9f"  # Kana
    "\ua000-\ua48f"  # Yi
)
_UNSPACED = re.compile(f"[{_HAN}{_OTHER_UNSPACED}]")
_GLYPH_CHOICES = re.compile("[\u200d\ufe00-\ufe0f\U000e0100-\U000e01ef]")  # The joiner and the variation selectors.
_APOSTROPHE = "\u02bc"  # Unicode counts it as a letter.


class _Scorer(evaluate.Metric):
    dtype = "string"

    def _info(self) -> Any:
        features = datasets.Features(dict.fromkeys(("predictions", "references"), datasets.Value(self.dtype)))
        return evaluate.MetricInfo(description=self.__doc__, citation="", inputs_description="", features=features)


class _RougeTokenizer:
    """rouge-score's own tokens for English, which it alone can read, and the words of every other script."""

    def __init__(self) -> None:
        self.english = import_extra("rouge_score.tokenizers", "metrics", "ROUGE").DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        tokens: list[str] = []
        for word in _words(text):
            tokens += self.english.tokenize(word) if word.isascii() else [word]
        return tokens


def _words(text: str) -> list[str]:
    """Runs of letters and digits with their marks, in one case. In an unspaced script each letter is a word."""
    folded = unicodedata.normalize("NFC", unicodedata.normalize("NFD", text).casefold())
    words = [""]
    for character in _GLYPH_CHOICES.sub("", folded).replace(_APOSTROPHE, " "):
        category, word = unicodedata.category(character), words[-1]
        if category in ("Mn", "Mc") and word:
            words[-1] += character
        elif category[0] in "LN" and _UNSPACED.match(character):
            words.append(character)
        elif category[0] != "L" and category != "Nd":
            words.append("")
        elif _UNSPACED.match(word):
            words.append(character)
        else:
            words[-1] += character
    return [word for word in words if word]


class Rouge(_Scorer):
    """The mean F-measures of rouge-score, with stemming, over the words of any script."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        kinds = ["rougeL", "rouge1", "rouge2"]
        rouge = import_extra("rouge_score.rouge_scorer", "metrics", "ROUGE")
        scorer = rouge.RougeScorer(kinds, tokenizer=_RougeTokenizer())
        scores = [scorer.score(*pair) for pair in zip(references, predictions, strict=True)]
        return {kind: fmean(score[kind].fmeasure for score in scores) for kind in kinds}


class Bleu(_Scorer):
    """sacreBLEU's corpus score, from 0 to 100. Each row is tokenized as the script of its reference needs."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        sacrebleu = import_extra("sacrebleu", "metrics", "BLEU")
        tokenizers = {name: sacrebleu.BLEU(tokenize=name).tokenizer for name in ("13a", "zh", "char")}
        if _bleu_tokenizer(" ".join(references)) == "zh":
            tokenizers["13a"] = tokenizers["zh"]  # A Chinese corpus also has rows of only Latin letters or digits.
        split_predictions, split_references = [], []
        for prediction, reference in zip(predictions, references, strict=True):
            tokenize = tokenizers[_bleu_tokenizer(reference)]
            split_predictions.append(tokenize(prediction.rstrip()))
            split_references.append(tokenize(reference.rstrip()))
        return {"bleu": sacrebleu.corpus_bleu(split_predictions, [split_references], tokenize="none", force=True).score}


def _bleu_tokenizer(text: str) -> str:
    """The name of sacreBLEU's tokenizer for a text, among those that need no further package."""
    unspaced = "".join(_UNSPACED.findall(text))
    spaced_words = re.findall(r"[^\W\d_]+", _UNSPACED.sub(" ", text))
    if len(unspaced) <= len(spaced_words):
        return "13a"
    han_share = len(re.findall(f"[{_HAN}]", unspaced)) / len(unspaced)
    return "zh" if han_share > 0.8 else "char"  # Japanese has Han too, but seldom so little kana.


class ExactMatch(_Scorer):
    """The share of predictions that equal their reference, apart from space at the ends."""

    def _compute(self, predictions: list[str], references: list[str]) -> dict[str, float]:
        return {"exact_match": fmean(a.strip() == b.strip() for a, b in zip(predictions, references, strict=True))}


class Accuracy(_Scorer):
    """The share of predictions that equal their reference."""

    dtype = "int64"

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        return {"accuracy": fmean(a == b for a, b in zip(predictions, references, strict=True))}


class MacroF1(_Scorer):
    """The mean F1 of the classes that occur among the predictions or the references."""

    dtype = "int64"

    def _compute(self, predictions: list[int], references: list[int]) -> dict[str, float]:
        return {"macro_f1": fmean(_f1_by_class(predictions, references).values())}


class F1(_Scorer):
    """The F1 of class 1 for a model with two classes, and the macro F1 for one with more."""

    dtype = "int64"

    def _compute(self, predictions: list[int], references: list[int], classes: int | None = None) -> dict[str, float]:
        scores = _f1_by_class(predictions, references)
        if classes is None:
            classes = len({1, *scores})
        return {"f1": scores.get(1, 0.0) if classes <= 2 else fmean(scores.values())}


def _f1_by_class(predictions: list[int], references: list[int]) -> dict[int, float]:
    hits = Counter(a for a, b in zip(predictions, references, strict=True) if a == b)
    return {label: 2 * hits[label] / seen for label, seen in Counter([*predictions, *references]).items()}


BUILT_IN = {
    "rouge": Rouge,
    "bleu": Bleu,
    "sacrebleu": Bleu,
    "exact_match": ExactMatch,
    "accuracy": Accuracy,
    "f1": F1,
    "macro_f1": MacroF1,
}
