"""An evaluation set that scores the model by itself, and so has no rows for the loop and no loss."""

from abc import ABC, abstractmethod
from typing import Literal

from toolkit.core.engine import Engine
from toolkit.loader.data import DataInfo


class Benchmark(DataInfo, ABC):
    """It stands among a Trainer's `evals`. Its `digest` covers all that its scores depend on, besides the weights."""

    @abstractmethod
    def score(self, engine: Engine, limit: int | None) -> dict[str, float]:
        """On its first `limit` documents. Every rank must call it, and all get the same."""

    @abstractmethod
    def mode(self, metric: str) -> Literal["min", "max"] | None:
        """Which way is better for one of its scores, where it knows."""
