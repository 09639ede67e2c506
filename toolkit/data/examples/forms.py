"""How a record becomes an example."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.examples.store import Example, Stored
from toolkit.data.readers.json_values import parse_json
from toolkit.data.readers.records import NOT_UNICODE, Schema, Values, as_text, is_unicode
from toolkit.data.readers.sources import Source
from toolkit.data.rows import Row
from toolkit.data.vocabulary import Tokenizer
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.loaded_info import tokenizer_info
from toolkit.loader.costs import size_of
from toolkit.migration.examples import Trait
from toolkit.settings import asked

Sets = Mapping[Source, Stored]


class Limit(NamedTuple):
    """The most tokens that one side of a row may have, and what says so."""

    tokens: int
    cause: str


def length_limit(tokenizer: Tokenizer, config: DataConfig, name: str) -> Limit:
    """The length that the setting `name` gives, or else the model's. `load_tokenizer` knows the latter."""
    if given := asked(config, name):
        return Limit(given, f"--data.{name} {given}")
    positions = tokenizer_info(tokenizer).position_limits.get(name, tokenizer.model_max_length)
    tokens = min(positions or 2**31, 2**31)
    return Limit(tokens, f"the model's {tokens:,} positions")


class Broken(Exception):
    """A record that cannot be used. The message says why, as a sentence."""


class Dropped(Exception):
    """A record with nothing to learn from. The message is the heading that it is counted under."""

    def __init__(self, heading: str, trait: Trait = Trait.NONE) -> None:
        super().__init__(heading)
        self.trait = trait


@dataclass
class Notes:
    """What is noted of one record while it is encoded."""

    notices: list[str] = field(default_factory=list)
    """What the user should hear of. Each ends a sentence such as "3 of 10 examples ..."."""
    unread: list[str] = field(default_factory=list)
    """Columns that the schema asked for, and that this record had no use for."""
    traits: Trait = Trait.NONE
    lacks_column: bool = False
    """Whether it has no column for a label or an answer, as opposed to an empty one."""
    setup: dict[str, Any] = field(default_factory=dict)
    """Of a conversation, its system prompt and its template's arguments."""


class Encoded(NamedTuple):
    examples: list[Example]
    """One, unless a long record is scored in windows."""
    content: list[str]
    """The texts that the copies of a record have in common."""
    prompt: list[str] | None = None
    """Those before its answer, if a record with only these would be kept."""


class Question(NamedTuple):
    """The ids of a prompt, and of the answer that a model should give to it. Neither is cut."""

    prompt: list[int]
    answer: list[int]


class Form(ABC):
    """How one recipe turns records into examples, and examples into batches."""

    keeps_unlabelled = False
    """Whether a training record with no label or answer gives an example, for a teacher to judge."""
    label_setting = "completion_column"
    """The one that names the column of a label or an answer."""
    label_names: Sequence[str] = ("answer", "response", "completion", "output", "target", "solution", "summary")
    """What such a column is often called."""

    def __init__(self, tokenizer: Tokenizer, *settings: object) -> None:
        """`settings` has whatever else decides the tokens. With the tokenizer, it makes the cache's `key`."""
        self.tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)  # Only fast tokenizers have one.
        rules = _digest_of(backend.to_str()) if backend else dict(tokenizer.get_vocab())
        specials = repr(tokenizer.special_tokens_map), tokenizer.model_input_names
        self.key = fingerprint(type(self).__name__, rules, tokenizer.truncation_side, specials, settings)

    def begin(self, sources: Sequence[Source]) -> None:  # noqa: B027
        """Called before any record is encoded. It may change `key`."""

    @abstractmethod
    def schema(self, config: SourceConfig) -> Schema: ...

    @abstractmethod
    def encode(self, values: Values, config: SourceConfig, notes: Notes, scored: bool) -> Encoded:
        """Raises Broken or Dropped for a record that gives no example. One that is `scored` should keep its targets."""

    @abstractmethod
    def finish(self, train: Sets, evals: Sets) -> None:
        """Called once all the data is encoded."""

    @abstractmethod
    def row(self, example: Example) -> Row: ...

    @abstractmethod
    def blank_row(self) -> Row:
        """A row with no target. It keeps the place of a record that a stored run counts on, and that is left out."""

    @abstractmethod
    def collate(self, rows: list[Row]) -> Mapping[str, object]: ...

    @abstractmethod
    def show(self, row: Row) -> tuple[str, str]:
        """A heading and a text, for a preview."""

    def size(self, example: Example) -> bytes:
        """That of its row, for the planner."""
        return size_of(len(example.ids))

    def unlabelled(self, stored: Stored) -> np.ndarray:
        """For each example, whether it has no label or answer."""
        return stored.marked() == 0

    def question(self, values: Values, config: SourceConfig) -> Question | None:
        """What a record that gave an example asks of a causal model, if anything."""
        return None

    def turn_ends(self) -> list[int]:
        """The tokens that end an answer."""
        return []


def _digest_of(backend: str) -> str:
    """Its JSON begins with how it was last asked to cut and pad, which is left out."""
    return hashlib.sha256(backend[backend.index('"added_tokens":') :].encode()).hexdigest()


def refuse_whole_file(values: Values) -> None:
    """Plain text can be the input of examples with no label, but only once it is divided."""
    if isinstance(next(iter(values.values())), Iterator):
        raise UsageError(
            "A text file is one document, and these rows must be separate prompts or texts. If each line is one, add "
            "--data.documents line."
        )


def parsed(value: object) -> Any:
    """Tables and some APIs hold lists and objects as JSON text."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        raise Broken(f"{value[:40]!r} is not the JSON that should stand there: {error}.") from None


def text_of(values: Values, column: str) -> str:
    """A column as text. A dot in its name reaches inside it, unless a column has that very name."""
    value = values.get(column)
    if column not in values and "." in column:
        outer, _, inner = column.partition(".")
        if not isinstance(values[outer], dict) or inner not in values[outer]:
            raise Broken(f'"{outer}" has no "{inner}" inside it.')
        value = values[outer][inner]
    if isinstance(value, list | dict | bytes):
        raise Broken(f'"{column}" is a {type(value).__name__} where text should be.')
    if not is_unicode(text := as_text(value)):
        raise Broken(NOT_UNICODE)
    return text


def column_pairs(config: SourceConfig, usual: Sequence[tuple[str, str]]) -> list[tuple[str, ...]]:
    """The (prompt, completion) columns to look for: the flags' names, or else the usual ones."""
    pairs = [(config.prompt_column or first, config.completion_column or second) for first, second in usual]
    outer = [tuple(name.partition(".")[0] for name in pair) for pair in pairs]
    return list(dict.fromkeys([*pairs, *outer]))


def prompt_columns(config: SourceConfig, usual: Sequence[tuple[str, str]]) -> list[tuple[str, ...]]:
    """The choices for a record that is a prompt alone."""
    return list(dict.fromkeys(pair[:1] for pair in column_pairs(config, usual)))


def lacks_answer(values: Values, config: SourceConfig, schema: Schema) -> bool:
    """Whether a record has only a prompt's column, or lacks the inner field that is named as the answer."""
    outer, dot, inner = (config.completion_column or "").partition(".")
    if dot and isinstance(values.get(outer), dict):
        return inner not in values[outer]
    return len(set(schema.choice(values))) == 1


def with_empty_answer(values: Values, config: SourceConfig, notes: Notes) -> Values:
    """A record that is a prompt alone, as a pair."""
    notes.lacks_column = True
    prompt, *others = values.items()
    return dict([prompt, (config.completion_column or "completion", ""), *others])


def chosen_pair(values: Values, config: SourceConfig) -> tuple[str, str]:
    names = list(values)
    return config.prompt_column or names[0], config.completion_column or names[1]
