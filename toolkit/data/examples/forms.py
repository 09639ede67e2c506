"""How a record becomes an example."""

import json
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.readers.records import Schema
from toolkit.data.text.documents import as_text, is_unicode
from toolkit.files import fingerprint
from toolkit.loaded_info import tokenizer_info
from toolkit.settings import asked

if TYPE_CHECKING:
    from toolkit.data.examples.store import Stored
    from toolkit.data.readers.sources import Source


class Limit(NamedTuple):
    """The most tokens that one side of a row may have, and what says so."""

    tokens: int
    cause: str


def length_limit(tokenizer: Any, config: DataConfig, name: str) -> Limit:
    """The length that the setting `name` gives, or else the model's. `load_tokenizer` knows the latter."""
    if given := asked(config, name):
        return Limit(given, f"--data.{name} {given}")
    known = tokenizer_info(tokenizer).position_limits
    tokens = min((known[name] if known else tokenizer.model_max_length) or 2**31, 2**31)
    return Limit(tokens, f"the model's {tokens:,} positions")


class Example(NamedTuple):
    ids: Any
    marks: Any
    """A small number for each token, which means what the form says."""
    note: str = ""


class Broken(Exception):
    """A record that cannot be used. The message says why, as a sentence."""


class Dropped(Exception):
    """A record with nothing to learn from. The message is the heading that it is counted under."""


MEDIA = ("image", "images", "video", "videos", "audio", "audios")
FEATURE, UNREAD = "uses ", "does not read "


def used(notices: Counter[str], feature: str) -> None:
    """Note that a record relies on a feature of its format. That is stored with the examples, and never printed."""
    notices[FEATURE + feature] = 1


def unread(notices: Counter[str], *columns: str) -> None:
    """Note columns that the schema asked for, and that this record had no use for."""
    notices.update(UNREAD + column for column in columns)


class Form:
    """How one recipe turns records into examples, and examples into batches."""

    def __init__(self, tokenizer: Any, *settings: Any) -> None:
        self.tokenizer = tokenizer
        backend = getattr(tokenizer, "backend_tokenizer", None)
        rules = json.loads(backend.to_str()) if backend else dict(tokenizer.get_vocab())
        rules |= {"truncation": tokenizer.truncation_side, "padding": None}
        specials = repr(tokenizer.special_tokens_map), tokenizer.model_input_names
        self.key = fingerprint(type(self).__name__, rules, specials, settings)

    def look_at(self, sources: Sequence["Source"]) -> None:
        """Called before any record is encoded. It may change `key`."""

    def schema(self, config: SourceConfig) -> Schema:
        raise NotImplementedError

    def encode(self, values: dict[str, Any], config: SourceConfig, notices: Counter[str]) -> Example:
        """Counts in `notices` whatever about a kept example the user should hear of."""
        raise NotImplementedError

    def examples(
        self, values: dict[str, Any], config: SourceConfig, notices: Counter[str], scored: bool
    ) -> list[Example]:
        """The rows for a record. One that is `scored` must keep all its targets."""
        return [self.encode(values, config, notices)]

    def content(self, values: dict[str, Any], config: SourceConfig) -> list[str]:
        """The texts that copies of a record have in common."""
        raise NotImplementedError

    def settle(self, train: Sequence["Stored"], evals: Sequence["Stored"]) -> None:
        """Called once all the data is encoded."""

    def row(self, example: Example) -> dict[str, Any]:
        raise NotImplementedError

    def blank_row(self) -> dict[str, Any]:
        """A row with no target. It keeps the place of a record that a stored run counts on, and that is left out."""
        raise NotImplementedError

    def collate(self, rows: list[dict[str, Any]]) -> Any:
        raise NotImplementedError

    def show(self, row: dict[str, Any]) -> tuple[str, str]:
        raise NotImplementedError


def text_of(values: dict[str, Any], column: str) -> str:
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
        raise Broken("half of a surrogate pair, which is no character.")
    return text


def column_pairs(config: SourceConfig, usual: Sequence[tuple[str, str]]) -> list[tuple[str, ...]]:
    """The (prompt, completion) columns to look for: the flags' names, or else the usual ones."""
    pairs = [(config.prompt_column or first, config.completion_column or second) for first, second in usual]
    outer = [tuple(name.partition(".")[0] for name in pair) for pair in pairs]
    return list(dict.fromkeys([*pairs, *outer]))


def chosen_pair(values: dict[str, Any], config: SourceConfig) -> tuple[str, str]:
    names = list(values)
    return config.prompt_column or names[0], config.completion_column or names[1]
