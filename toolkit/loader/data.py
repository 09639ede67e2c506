"""What a data set tells the loop, beyond its rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np
from torch.utils.data import DataLoader, IterableDataset

from toolkit.access import Access
from toolkit.errors import UsageError
from toolkit.loader.order import Cursor, Order
from toolkit.loader.plan import Plan

DATA_BEGAN = "data began after"
"""The decision that holds the step after which the run came to have its present data."""


class Earlier(NamedTuple):
    """What a checkpoint has of its data."""

    step: int
    identity: Mapping[str, Any]
    cursor: Cursor
    settings: Mapping[str, Any]
    decisions: Mapping[str, Any]


class DataOrigin(Protocol):
    """Where the recipes' training data came from."""

    access: Access
    cache: Path
    """The token cache's folder."""

    def changes(self, decisions: dict[str, Any]) -> list[str]:
        """What differs from a stored run's data, beyond what the data's identity shows."""
        ...

    def decide(self, before: dict[str, Any], other_data: bool) -> dict[str, Any]:
        """What the run stores from now on, given what was stored for its weights."""
        ...

    def cursor_after(self, earlier: Earlier) -> Cursor:
        """A place in this data at which each source that a checkpoint's had too goes on where it stood."""
        ...


class DataInfo:
    """The toolkit's data sets derive from this, and override what they know. The defaults are those of any data."""

    identity: Mapping[str, Any] | None = None
    """What decides the rows and their order. Without it, data is recognised by a sample of its rows."""
    endless = False
    """Whether it cycles, and so has no epochs."""
    seq_len: int | None = None
    """The tokens in each row, where all have as many."""
    longest = 0
    """The tokens in the longest row, where rows differ."""
    has_sizes = False
    """Whether it knows its rows' `sizes`."""
    access = Access()
    """Who may read it."""
    origin: DataOrigin | None = None

    @property
    def digest(self) -> str | None:
        """Of all its rows, where that is known without reading them."""
        return None

    def longest_rows(self) -> list[int]:
        """The indices of the rows that need the most memory."""
        return []

    def sizes(self, indices: Sequence[int]) -> np.ndarray:
        """An item of `costs.SIZE` for each of these rows, without reading them."""
        raise NotImplementedError

    def row_order(self, seed: int, shuffle: bool) -> Order | None:
        """An order of its own, in place of every row once per epoch."""
        return None

    def summary(self) -> str | None:
        """Its size, for the start-up summary."""
        return None

    def describe_run(self, plan: Plan, last_step: int | None) -> str | None:
        """The summary's lines on what a run will take from it."""
        return None


class PackedStream(DataInfo, ABC):
    """An iterable that uses no global generator and that no hook changes, so a thread may read it ahead."""

    collate: Callable[[list[Any]], Any]
    """Its own, which uses no global generator either."""

    @abstractmethod
    def packed_rows(self) -> Iterator[bytes]:
        """What iterating it gives, in a form that is cheap to make and to send."""

    @abstractmethod
    def unpack(self, packed: bytes) -> Any: ...

    def __iter__(self) -> Iterator[Any]:
        return map(self.unpack, self.packed_rows())


@runtime_checkable
class _HasIdentity(Protocol):
    identity: Mapping[str, Any]


def data_info(data: object) -> DataInfo:
    """Of any data. The user's own may have an `identity`."""
    if isinstance(data, DataInfo):
        return data
    info = DataInfo()
    if isinstance(data, _HasIdentity):
        info.identity = data.identity
    return info


def access_to(sets: Iterable[object]) -> Access:
    """Who may read all of them."""
    infos = map(data_info, sets)
    return Access.to_all(info.origin.access if info.origin else info.access for info in infos)


def indexed_length(data: Any) -> int | None:
    """The number of rows of indexed data; None for an iterable."""
    if isinstance(data, DataLoader) and data.batch_sampler is not None:
        raise UsageError("The Trainer forms the batches itself. Pass loader.dataset, and its collate_fn as collate=.")
    if isinstance(data, str | dict):
        raise UsageError(f"Data must be a sequence or an iterable of rows, not a {type(data).__name__}.")
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset):
        if not len(data):
            raise UsageError("The data has no rows. Check what it was made from.")
        return len(data)
    if not hasattr(data, "__iter__"):
        raise UsageError(f"Data needs __len__ and __getitem__, or __iter__; {type(data).__name__} has neither.")
    return None
