"""A metric that runs the model itself."""

from collections.abc import Iterable, Mapping
from typing import Any

from toolkit.core.engine import Engine
from toolkit.metrics import Metric


class SetMetric(Metric):
    """It measures what its own pass over an evaluation set gives, and never sees the task's outputs."""

    in_training = False

    def outputs(self, engine: Engine, name: str, limit: int | None) -> Iterable[tuple[int, Mapping[str, Any]]]:
        """For `measure`: this data rank's part of a set's first `limit` rows, each with its place in the set.

        Every rank calls it.
        """
        raise NotImplementedError
