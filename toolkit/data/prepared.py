"""What every kind of data hands to a recipe."""

from collections.abc import Callable
from typing import Any, NamedTuple

from toolkit.data.config import DataConfig
from toolkit.data.sources import Source

HOLDOUT = 0.05


class Prepared(NamedTuple):
    """What `prepare` returns: the Trainer's data, `evals` and `collate`, and the names of the training sources."""

    train: Any
    """None when there is no training data."""
    evals: dict[str, Any]
    sources: list[str]
    collate: Callable[[list[Any]], Any]
    show: Callable[[Any], tuple[str, str]]
    """A row's heading and text, for a preview."""


def find_sources(config: DataConfig) -> tuple[list[Source], list[Source]]:
    """The training sources and the evaluation sets. Whatever is missing is reported here, before any slow work."""
    train = [Source(name, "train", own, config.streaming) for name, own in config.sources("train").items()]
    evals = [Source(name, role, own) for role in ("validation", "test") for name, own in config.sources(role).items()]
    return train, evals


def set_name(source: Source) -> str:
    """An evaluation set's name. Every test set's starts with `test`, which holds it back until the end."""
    return f"test.{source.name}" if source.role == "test" and source.name != "test" else source.name
