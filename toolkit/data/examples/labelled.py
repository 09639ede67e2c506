"""Texts, or pairs of texts, with a class each."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from toolkit.console import log
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples import classes, extras
from toolkit.data.examples.classes import WHOLE, is_placeholder, key_of_label
from toolkit.data.examples.fitting import Fitter, checked_limit
from toolkit.data.examples.forms import (
    Broken,
    Dropped,
    Encoded,
    Form,
    Notes,
    Sets,
    text_of,
)
from toolkit.data.examples.rows import encoder_inputs, padded
from toolkit.data.examples.store import Example, Stored
from toolkit.data.examples.token_rows import BESIDE_IDS, TokenRows, note_highest_id
from toolkit.data.examples.unknown import Unknown
from toolkit.data.readers.records import Schema, Values
from toolkit.data.readers.sources import Source
from toolkit.data.rows import IGNORE, UNLABELLED, Row
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError, some
from toolkit.files import fingerprint
from toolkit.migration.examples import Trait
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
_LIST_AS_TEXT = re.compile(r"""\[(["'\d].*)?\]""")  # As a table holds one.
_NO_TEXT = "example| with no text"
_SEVERAL = "its label is a list. Multi-label classes are not supported: give each row one label."


@dataclass
class LabelledConfig(DataConfig):
    """Where the labelled texts are, how to read them, and their classes."""

    seq_len: int = setting(0, minimum=0)
    """Input tokens per row. A longer example is cut, and counted. 0 means the model's limit."""
    labels: list[str] = setting(list)
    """The classes in order, as in negative,positive; numbers in the data count from 0 into it. Unset: those of the
    model's head, or else those in the data. A label such as -1 or NaN is a class only if it is named."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.labels and len(set(map(key_of_label, self.labels))) < max(2, len(self.labels)):
            raise SettingError("labels", "must name at least two classes, each once.")


class Labelled(Form):
    """The form of texts with a class.

    `head` has the labels of a model that already classifies. After `prepare`, `labels` has the run's, in order.
    With `keeps_unlabelled`, a training row that has no label gets -1, for a teacher to judge.
    """

    label_setting = "label_column"
    label_names = ("label", "class", "category", "target", "sentiment", "polarity", "rating", "intent", "topic")

    def __init__(
        self, tokenizer: Tokenizer, config: LabelledConfig, head: Sequence[str] = (), *, keeps_unlabelled: bool = False
    ) -> None:
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token
        if tokenizer.pad_token is None:
            raise UsageError("The tokenizer has no token to pad with, and no end token. Give it a pad_token.")
        self.config, self.limit = config, checked_limit(tokenizer, config, "seq_len")
        super().__init__(tokenizer, self.limit, "with extras")
        self.head, self.labels, self.keeps_unlabelled = list(head), list(config.labels), keeps_unlabelled
        self._fitter, self._token_rows = Fitter(tokenizer), TokenRows(tokenizer)
        self._unknown = Unknown(self._fitter)
        self._key_of_tokens, self._stored_classes = self.key, classes.stored_classes()
        self._ids: dict[str, int] = {}
        self.begin([])

    def begin(self, sources: Sequence[Source]) -> None:
        self._in_files = classes.names_in_files(sources)
        self._file_names = {name for names in self._in_files for name in names}
        kept = self._stored_classes if classes.needs_its_placeholder(self._stored_classes) else []
        named = [*(self.config.labels or [*self.head, *kept]), *self._file_names]
        self._named = {key_of_label(name) for name in named}
        doubtful = sorted(key for key in self._named if any(map(is_placeholder, (key, key.title(), key.upper()))))
        self.key = fingerprint(self._key_of_tokens, doubtful, sorted(self._file_names))

    @property
    def model_fields(self) -> dict[str, Any]:
        """What the model's config must say, for `load_model`."""
        names = {"id2label": dict(enumerate(self.labels)), "label2id": {name: i for i, name in enumerate(self.labels)}}
        return {**names, "pad_token_id": self.tokenizer.pad_token_id, "problem_type": "single_label_classification"}

    def schema(self, config: SourceConfig) -> Schema:
        config.refuse_unused("text", "pair", "label")
        texts: list[tuple[str, ...]] = [*_TEXTS, ("input_ids",)]
        shown = "text"
        if config.text_column or config.pair_column:
            shown = config.text_column or "text"
            texts = [(shown, *filter(None, [config.pair_column]))]
        labels, inputs = _label_columns(config), (shown, *filter(None, [config.pair_column]))
        if self.keeps_unlabelled:
            plain_text = None if config.pair_column else shown
            return Schema(texts, "--data.text_column", [*labels, *_optional(config)], plain_text, shown=inputs)
        choices = [(*columns, label) for columns in texts for label in labels]
        flags = "--data.text_column and --data.label_column"
        return Schema(choices, flags, _optional(config), shown=(*inputs, labels[0]))

    def encode(self, values: Values, config: SourceConfig, notes: Notes, scored: bool) -> Encoded:
        optional, labels = _optional(config), _label_columns(config)
        columns = [name for name in values if name not in (*optional, *labels)]
        label_column = next((name for name in labels if name in values), None)
        notes.lacks_column = label_column is None
        others = {name: values[name] for name in optional if name in values}
        if columns == ["input_ids"]:
            ids, types = self._token_rows.inputs(values, self.limit, notes)
            if not ids:
                raise Dropped(_NO_TEXT)
            extras.check_extras(others, notes, also_read=BESIDE_IDS)
            label = self._label(values, label_column, notes, scored)
            return Encoded([Example(np.array(ids), np.array(types), label)], [str(ids)])

        texts = [text_of(values, column) for column in columns]
        texts[0] = extras.whole_input(texts[0], others, notes)
        if not any(text.strip() for text in texts):
            raise Dropped(_NO_TEXT)
        extras.check_extras(others, notes, also_read=extras.TEXTS)
        label = self._label(values, label_column, notes, scored)
        encoding = self._fitter.inputs(texts, self.limit, config, notes)
        if not (ids := encoding["input_ids"]):
            raise Broken("the tokenizer lacks every character of its text.")
        self._unknown.count_input(ids, texts, notes)
        types = encoding.get("token_type_ids", [0] * len(ids))
        return Encoded([Example(np.array(ids), np.array(types), label)], texts)

    def _label(self, values: Values, column: str | None, notes: Notes, scored: bool) -> str:
        """Empty for a row that is kept without one."""
        if column and isinstance(values[column], list):
            raise Broken(_SEVERAL)
        label = text_of(values, column).strip() if column else ""
        if label in self._file_names:
            notes.traits |= Trait.CLASS_NAME
        if label and key_of_label(label) in self._named:
            return label
        if self.keeps_unlabelled and not scored and (not label or is_placeholder(label)):
            notes.notices.append("have no label, and learn from the teacher alone")
            return ""
        if not label:
            raise Dropped("example| with no label", Trait.NO_LABEL)
        if is_placeholder(label):
            raise Dropped(classes.PLACEHOLDER, Trait.PLACEHOLDER_LABEL)
        if _LIST_AS_TEXT.fullmatch(label) and label not in self._stored_classes:
            raise Broken(_SEVERAL)
        if re.fullmatch(r"[-+]?\d*[.,]\d+", label) and not WHOLE.fullmatch(label):
            raise Broken(f"its label {label} is a fraction, and this recipe does no regression.")
        return label

    def finish(self, train: Sets, evals: Sets) -> None:
        self._unknown.refuse_too_many(train)
        sets = {**train, **evals}
        note_highest_id(self.tokenizer, sets.values())
        if not asked(self.config, "seq_len"):
            derive(self.config, "seq_len", max(int(stored.lengths().max()) for stored in sets.values()))

        found = {source: Counter(filter(None, _notes(stored))) for source, stored in sets.items()}
        deciding = train or evals
        spellings = sum((found[source] for source in deciding), Counter[str]())
        self._choose_classes(deciding, spellings)
        for source, labels in found.items():
            if unknown := [label for label in labels if key_of_label(label) not in self._ids]:
                raise UsageError(
                    f"{source.label} has the label {unknown[0]!r}, and the classes are {some(self.labels, 20)}. "
                    "Fix the data, or name the classes in order with --data.labels."
                )
        totals: Counter[int] = Counter()
        for label, number in spellings.items():
            totals[self._ids[key_of_label(label)]] += number
        shown = [f"{name} ({totals[index]:,})" for index, name in enumerate(self.labels)]
        log.info("%d classes: %s", len(shown), some(shown, 12))

    def unlabelled(self, stored: Stored) -> np.ndarray:
        return np.array([not label for label in _notes(stored)])

    def _choose_classes(self, sources: Iterable[Source], spellings: Counter[str]) -> None:
        """Sets `labels`, and the index that each spelling stands for."""
        given, stored = self.config.labels, self._stored_classes
        own = classes.names_in_files(sources)
        from_files = list(dict.fromkeys(name for names in own for name in names))
        if not given and stored and self._indices(stored, renames=True).keys() >= set(map(key_of_label, spellings)):
            self.labels, self._ids = stored, self._indices(stored, renames=True)
            if unused := [name for name in stored if is_placeholder(name) and key_of_label(name) not in self._named]:
                log.warning(
                    "This run made a class of the placeholder %s. Its head keeps that output, and such rows are no "
                    "longer trained on. If it is a class, add --data.labels=%s.",
                    ", ".join(unused),
                    ",".join(stored),
                )
            return
        is_nameless = all(re.fullmatch(r"(LABEL_)?\d+", name) for name in self.head)
        takes_names = all(name.startswith("LABEL_") for name in self.head) and len(from_files) == len(self.head)
        head = [] if takes_names else self.head
        self.labels = list(given or head or from_files or classes.classes_in_data(spellings))
        self._ids = self._indices(self.labels, renames=bool(given or (head and is_nameless)))

    def _indices(self, labels: Sequence[str], renames: bool) -> dict[str, int]:
        """Where `labels` may be other names for a file's classes, and none is the same, the file's numbers count."""
        by_name = {key_of_label(name): index for index, name in enumerate(labels)}
        by_number = {} if any(map(WHOLE.fullmatch, by_name)) else {str(index): index for index in range(len(labels))}
        indices = by_number | by_name
        if not renames:
            return indices
        for names in self._in_files:
            keys = list(map(key_of_label, names))
            if by_name.keys().isdisjoint(keys):
                indices = {key: indices[str(n)] for n, key in enumerate(keys) if str(n) in indices} | indices
        return indices

    def row(self, example: Example) -> Row:
        return {
            "input_ids": example.ids,
            "token_type_ids": example.marks.astype(int),
            "label": self._ids[key_of_label(example.note)] if example.note else UNLABELLED,
        }

    def blank_row(self) -> Row:
        ids = np.array(self._fitter.tokenizer("a")["input_ids"] or [0])
        return {"input_ids": ids, "token_type_ids": np.zeros_like(ids), "label": IGNORE}

    def collate(self, rows: list[Row]) -> dict[str, torch.Tensor]:
        rows = [row for row in rows if row["label"] != IGNORE] or rows
        side = self.tokenizer.padding_side
        batch = encoder_inputs(rows, self.tokenizer.pad_token_id, side)
        if "token_type_ids" in self.tokenizer.model_input_names:
            batch["token_type_ids"] = padded(rows, "token_type_ids", self.tokenizer.pad_token_type_id, side)
        return {**batch, "labels": torch.tensor([row["label"] for row in rows])}

    def show(self, row: Row) -> tuple[str, str]:
        if row["label"] == IGNORE:
            return "left out", ""
        text = self.tokenizer.decode(row["input_ids"])
        label = "(no label)" if row["label"] == UNLABELLED else f"⟦{self.labels[row['label']]}⟧"
        return f"{len(row['input_ids'])} inputs", f"───\n{text}\n{label}"


def _notes(stored: Stored) -> Iterator[str]:
    return (stored[index].note for index in range(len(stored)))


def _label_columns(config: SourceConfig) -> list[str]:
    return [config.label_column] if config.label_column else ["label", "labels"]


def _optional(config: SourceConfig) -> list[str]:
    """Whoever names the text's column has chosen to classify by text, so media are then merely unread."""
    columns = (*extras.TEXTS, *extras.MARKS, *(() if config.text_column else extras.NOT_TEXT), *BESIDE_IDS)
    return extras.other_than(columns, [config.text_column, config.pair_column, config.label_column])
