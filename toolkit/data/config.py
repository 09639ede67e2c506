"""Where the data is, and how to read it."""

import codecs
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from toolkit.files import user_cache
from toolkit.metric_keys import METRIC_GROUPS, is_test
from toolkit.settings import SettingError, Settings, convert, setting


@dataclass
class ReadConfig(Settings):
    text_column: str | None = None
    """The column or JSON field that holds the text. Unset: text, or else input_ids."""
    prompt_column: str | None = None
    """In fine-tuning, the column with the input; a dot reaches inside one, as in translation.en. Unset: a usual name,
    such as prompt or question."""
    completion_column: str | None = None
    """In fine-tuning, the column with the answer. Unset: a usual name, such as completion or answer."""
    messages_column: str | None = None
    """In fine-tuning, the column with a conversation. Unset: messages or conversations."""
    chosen_column: str | None = None
    """In preference tuning, the column with the better answer. Unset: chosen."""
    rejected_column: str | None = None
    """In preference tuning, the column with the worse answer. Unset: rejected."""
    label_column: str | None = None
    """In classification, the column with the class. Unset: label."""
    pair_column: str | None = None
    """In classification, the column with the second text of a pair."""
    columns: list[str] = setting(list)
    """Column names for a CSV or TSV file that has no header, as in text,label."""
    encoding: str = "utf-8"
    """The text encoding of the files, such as cp1252 or utf-16."""
    documents: Literal["file", "line", "paragraph"] = "file"
    """What one document is in a text file. Paragraphs end at blank lines."""
    quoted: bool | None = None
    """Whether quotes in a table enclose fields, as spreadsheets write them. Unset: yes, but in a tab-separated file
    only if its first 8 MB show it."""
    skip_broken: bool = False
    """Skip and count the records that cannot be read, instead of stopping at the first."""
    special_tokens: bool = False
    """Read a special token's spelling, such as <|endoftext|>, as that token and not as text."""
    token_dtype: Literal["uint16", "uint32", "int32", "int64"] | None = None
    """The type of the ids in a .bin file. Unset: uint16 if the vocabulary fits, or else uint32. It must not contradict
    a header or an index."""
    config: str | None = None
    """The config of a Hub data set."""
    split: str | None = None
    """The split of a data set or a folder to train on. Unset: train. Other sets take the split of their own name."""

    def refuse_unused(self, *used: str) -> None:
        """A column that the recipe does not read was surely meant for something."""
        for kind in ("text", "prompt", "completion", "messages", "chosen", "rejected", "label", "pair"):
            if kind not in used and getattr(self, f"{kind}_column"):
                flags = ", ".join(f"--data.{each}_column" for each in used)
                raise SettingError(f"data.{kind}_column", f"is not read by this recipe, which has {flags}.")

    def __post_init__(self) -> None:
        super().__post_init__()
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise SettingError("encoding", f"{self.encoding} is unknown. Try utf-8, cp1252 or utf-16.") from None


@dataclass
class SourceConfig(ReadConfig):
    """One named source. It reads as the data section says, except where it says otherwise."""

    path: Any = None
    weight: float | dict[int, float] | None = None
    """Its share of the rows; or a map from first step to share, such as {1: 0.2, 9000: 0.5}."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.path is None:
            raise SettingError("path", "is missing. Give the source a file, folder, glob, URL or data set.")
        if self.weights and (min(self.weights.values()) < 0 or min(self.weights) > 1):
            raise SettingError("weight", "must not be negative, and must start at step 1, as in {1: 0.2, 9000: 0.5}.")

    @property
    def weights(self) -> dict[int, float]:
        if self.weight is None:
            return {}
        return self.weight if isinstance(self.weight, dict) else {1: self.weight}


@dataclass
class DataConfig(ReadConfig):
    """Where the training, validation and test texts are, and how to read them."""

    train: Any = None
    """Files, folders, globs, URLs or a Hub data set. In YAML also a map of named sources, each a path or a map of
    path, weight and any of the reading settings."""
    validation: Any = None
    """Like train; a map gives several named sets. Unset: a part of the training data is held out."""
    test: Any = setting(None, neutral=True)
    """Like train. It is scored once, at the end."""
    holdout: float | None = setting(None, minimum=0, below=1)
    """The fraction of each source to hold out when there is no validation data; 0 for none. Unset: 0.05, up to
    4M characters, 1M token ids or 2,000 examples. Of a stream, only the first 8M characters or 2M ids count."""
    seq_len: int = setting(256, minimum=1)
    """Input tokens per row."""
    streaming: bool = False
    """Read and tokenize the training data as the run goes, for a corpus too large to prepare."""
    shuffle_buffer: int = setting(10_000, minimum=1)
    """Rows that a stream holds back to shuffle. Each checkpoint stores them."""
    cache_dir: str | None = setting(None, per_launch=True)
    """Where prepared tokens are kept. Unset: $XDG_CACHE_HOME/toolkit, or ~/.cache/toolkit."""

    def __post_init__(self) -> None:
        super().__post_init__()
        weighted = {name: source.weights for name, source in self.sources("train").items() if source.weights}
        if weighted and (missing := [name for name in self.sources("train") if name not in weighted]):
            raise SettingError("train", f"gives no weight to {', '.join(missing)}. Weight every source, or none.")
        for step in {max(1, step) for weights in weighted.values() for step in weights}:
            if not any(weight_at(weights, step) for weights in weighted.values()):
                raise SettingError("train", f"has only weights of 0 from step {step}. Raise one of them.")
        for role in ("validation", "test"):
            if any(source.weights for source in self.sources(role).values()):
                raise SettingError(role, "takes no weights, since every row is scored once. Remove them.")
        if self.holdout and self.validation is not None:
            raise SettingError("holdout", "has no effect beside --data.validation. Drop one of them.")

    def sources(self, role: str) -> dict[str, SourceConfig]:
        """The sources of train, validation or test, by name. One without a name has that of its role."""
        given = getattr(self, role)
        if given is None:
            return {}
        if isinstance(given, Mapping) and not given:
            raise SettingError(role, "is an empty map. Name a source in it, or drop it.")
        named = _is_map(given) and "path" not in given
        entries = given if named else {role: given}
        shared = {field.name: getattr(self, field.name) for field in fields(ReadConfig)}
        if role != "train":
            shared["split"] = None
        found = {}
        for name, entry in entries.items():
            if not re.fullmatch(r"[\w.-]+", str(name)):
                raise SettingError(role, f"has a source named {name!r}. Use letters, digits, _ . and - only.")
            if named and ((role != "test" and is_test(str(name))) or (role == "train" and name in METRIC_GROUPS)):
                raise SettingError(
                    role, f"has a source named {name}, which means something else in metrics. Rename it."
                )
            own = entry if _is_map(entry) else {"path": entry}
            try:
                found[str(name)] = convert({**shared, **own}, SourceConfig)
            except SettingError as error:
                section = f"{role}.{name}" if named else role
                raise SettingError(f"{section}.{error.name}", error.problem) from None
        return found

    @property
    def given(self) -> bool:
        """Whether any data is named."""
        return any(source is not None for source in (self.train, self.validation, self.test))

    @property
    def has_validation(self) -> bool:
        """Whether there will be a validation set, named or held out."""
        return self.validation is not None or (self.train is not None and self.holdout != 0)

    @property
    def cache(self) -> Path:
        return Path(self.cache_dir).expanduser() if self.cache_dir else user_cache()


def _is_map(value: object) -> bool:
    """Of settings or of sources. A DatasetDict is a mapping too, and a single source."""
    return isinstance(value, Mapping) and not hasattr(value, "save_to_disk")


def weight_at(weights: Mapping[int, float], step: int) -> float:
    return weights[max(first for first in weights if first <= step)]
