"""Texts, or pairs of texts, with a class each."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from toolkit.console import log
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.example_rows import Stored
from toolkit.data.forms import Broken, Dropped, Example, Form, length_limit, text_of
from toolkit.data.pairs import encoder_inputs, fitted, padded
from toolkit.data.records import Schema
from toolkit.errors import UsageError
from toolkit.settings import SettingError, asked, derive, setting

_TEXTS = [
    ("text", "text_pair"),
    ("sentence1", "sentence2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question1", "question2"),
    ("text",),
    ("sentence",),
]
_WHOLE = re.compile(r"[-+]?\d+(\.0*)?")


@dataclass
class LabelledConfig(DataConfig):
    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut, and counted. 0 means the model's limit."""
    labels: list[str] = setting(list)
    """The classes in order, as in negative,positive; numbers in the data count from 0 into it. Unset: those of the
    model's head, or else those in the data."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and len(set(map(_key, self.labels))) < max(2, len(self.labels)):
            raise SettingError("labels", "must name at least two classes, each once.")


def _key(label: str) -> str:
    """What a label's spellings have in common: Positive and positive, or 1 and 1.0."""
    label = label.strip()
    return str(int(label.partition(".")[0])) if _WHOLE.fullmatch(label) else label.casefold()


class Labelled(Form):
    """The form of texts with a class.

    `head` has the labels of a model that already classifies. After `prepare`, `labels` has the run's, in order.
    """

    def __init__(self, tokenizer: Any, config: LabelledConfig, head: Sequence[str] = ()) -> None:
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        self.config, self.limit = config, length_limit(tokenizer, config, "seq_len")
        super().__init__(tokenizer, self.limit)
        self.head, self.labels = list(head), list(config.labels)
        self._ids: dict[str, int] = {}

    @property
    def model_fields(self) -> dict[str, Any]:
        """What the model's config must say, for `load_model`."""
        names = {"id2label": dict(enumerate(self.labels)), "label2id": {name: i for i, name in enumerate(self.labels)}}
        return {**names, "pad_token_id": self.tokenizer.pad_token_id, "problem_type": "single_label_classification"}

    def schema(self, config: SourceConfig) -> Schema:
        config.refuse_unused("text", "pair", "label")
        texts: list[tuple[str, ...]] = [*_TEXTS]
        if config.text_column or config.pair_column:
            texts = [(config.text_column or "text", *filter(None, [config.pair_column]))]
        labels = [config.label_column] if config.label_column else ["label", "labels"]
        choices = [(*columns, label) for columns in texts for label in labels]
        return Schema(choices, "--data.text_column and --data.label_column", shown=(*texts[-2:][0], labels[0]))

    def encode(self, values: dict[str, Any], config: SourceConfig, notices: Counter[str]) -> Example:
        *texts, label = (text_of(values, column) for column in values)
        if not any(text.strip() for text in texts):
            raise Dropped("example| with no text")
        if not label.strip():
            raise Broken("it has no label.")
        if re.fullmatch(r"[-+]?\d*[.,]\d+", label.strip()) and not _WHOLE.fullmatch(label.strip()):
            raise Broken(f"its label {label} is a fraction, and this recipe does no regression.")
        pair = dict(zip(("text", "text_pair"), texts, strict=False))
        encoding = fitted(self.tokenizer, self.limit, config, notices, **pair)
        ids = encoding["input_ids"]
        return Example(ids, encoding.get("token_type_ids", [0] * len(ids)), label.strip())

    def content(self, values: dict[str, Any], config: SourceConfig) -> list[str]:
        return [text_of(values, column) for column in values][:-1]

    def settle(self, train: Sequence[Stored], evals: Sequence[Stored]) -> None:
        if not asked(self.config, "seq_len"):
            derive(self.config, "seq_len", max(int(stored.lengths().max()) for stored in (*train, *evals)))
        found = {stored: Counter(stored[index].note for index in range(len(stored))) for stored in (*train, *evals)}
        self.labels = self.labels or self.head or _from_data(train or evals, found)
        by_name = {_key(name): index for index, name in enumerate(self.labels)}
        by_number = {} if any(map(_WHOLE.fullmatch, by_name)) else {str(i): i for i in range(len(self.labels))}
        self._ids = by_number | by_name
        for stored, counts in found.items():
            if unknown := [label for label in counts if _key(label) not in self._ids]:
                raise UsageError(
                    f"{stored.source.label if stored.source else ''} has the label {unknown[0]!r}, and the classes are "
                    f"{', '.join(self.labels[:20])}. Mend the data, or name the classes in order with --data.labels."
                )
        totals = Counter[int]()
        for stored in train or evals:
            for label, number in found[stored].items():
                totals[self._ids[_key(label)]] += number
        shown = [f"{name} ({totals[index]:,})" for index, name in enumerate(self.labels)]
        log.info("%d classes: %s%s", len(shown), ", ".join(shown[:12]), ", ..." * (len(shown) > 12))

    def row(self, example: Example) -> dict[str, Any]:
        return {
            "input_ids": example.ids,
            "token_type_ids": example.marks.astype(int),
            "label": self._ids[_key(example.note)],
        }

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        batch = encoder_inputs(rows, self.tokenizer.pad_token_id)
        if "token_type_ids" in self.tokenizer.model_input_names:
            batch["token_type_ids"] = padded(rows, "token_type_ids", 0)
        return {**batch, "labels": torch.tensor([row["label"] for row in rows])}

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        text = self.tokenizer.decode(row["input_ids"])
        return f"{len(row['input_ids'])} inputs", f"───\n{text}\n⟦{self.labels[row['label']]}⟧"


def _from_data(sets: Sequence[Stored], found: dict[Stored, Counter[str]]) -> list[str]:
    """A data set's own class names, or else the labels that occur: numbers by value, names by the alphabet."""
    for source in (stored.source for stored in sets if stored.source):
        if names := source.shards[0].class_names(source.config.label_column or "label"):
            return names
    spellings = sum((found[stored] for stored in sets), Counter[str]())
    usual = {_key(label): label for label, _ in reversed(spellings.most_common())}
    if len(usual) < 2 or (len(usual) > 20 and len(usual) > spellings.total() / 2):
        raise UsageError(
            f"The data has {len(usual):,} different labels in {spellings.total():,} rows, which gives no classes to "
            "learn. Check --data.label_column."
        )
    return sorted(usual, key=int) if all(map(_WHOLE.fullmatch, usual)) else [usual[key] for key in sorted(usual)]
