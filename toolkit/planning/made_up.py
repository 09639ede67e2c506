"""Rows of the greatest length, in place of a recipe's data."""

import json
import random
import string
from dataclasses import fields
from pathlib import Path
from typing import Any

from toolkit.data.config import DataConfig, ReadConfig
from toolkit.data.examples.chat import ChatConfig, PreferencesConfig
from toolkit.data.examples.labelled import LabelledConfig
from toolkit.data.examples.pairs import PairsConfig

ASSUMED_TOKENS, ASSUMED_TARGETS = 2048, 256
"""Where the settings leave the length to the data. A model's own limit still cuts them."""


def replace_data(config: DataConfig, folder: Path) -> None:
    """Write records of the kind that `config` reads, and name them as its only data."""
    path = folder / "rows.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in _records(config)))
    for field in fields(ReadConfig):
        setattr(config, field.name, getattr(ReadConfig(), field.name))
    if isinstance(config, PairsConfig):
        config.prefix = ""  # It counts towards a row's length.
    config.train, config.validation, config.test = str(path), None, None
    config.holdout, config.streaming, config.cache_dir = 0.0, False, str(folder / "cache")


def _records(config: DataConfig) -> list[dict[str, Any]]:
    tokens = config.seq_len or ASSUMED_TOKENS
    if isinstance(config, LabelledConfig):
        labels: list[Any] = config.labels or [0, 1]
        return [{"input_ids": _ids(tokens, seed), "label": label} for seed, label in enumerate(labels)]
    if isinstance(config, PairsConfig):
        return [{"input_ids": _ids(tokens), "labels": _ids(config.target_len or ASSUMED_TARGETS)}]
    if isinstance(config, PreferencesConfig):  # Nearly all is answer, which the sides cannot share.
        return [{"prompt": "a", "chosen": "a " * tokens, "rejected": "I " * tokens}]
    if isinstance(config, ChatConfig):
        return [{"input_ids": _ids(tokens + 1), "labels": _ids(tokens + 1)}]
    # Text, so that a tokenizer can be trained on it. A word takes at least one token.
    rng = random.Random(0)
    words = ["".join(rng.choices(string.ascii_lowercase, k=6)) for _ in range(max(8192, 3 * tokens))]
    size = tokens // 8 + 1
    return [{"text": " ".join(words[start : start + size])} for start in range(0, len(words), size)]


def _ids(count: int, seed: int = 0) -> list[int]:
    """Any vocabulary has these, as ordinary tokens."""
    return random.Random(seed).choices(range(110, 250), k=count)
