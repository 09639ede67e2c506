"""The steps of one data set, and the position in them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass, replace
from typing import Any

from toolkit import liveness
from toolkit.loader.data import data_info
from toolkit.loader.order import Cursor
from toolkit.loader.plan import Plan
from toolkit.loader.planner import Budget
from toolkit.loader.rows import Share
from toolkit.loader.splitter import Splitter


@dataclass(frozen=True)
class LoaderOptions:
    """How the data is gone through."""

    plan: Plan
    seed: int
    shuffle: bool = False
    workers: int = 0
    limit: int | None = None
    """Rows that an epoch takes at most."""
    resumable: bool = True


class Loader(ABC):
    """`cursor` is that of the last step consumed, however far loading has run ahead."""

    length: int | None = None
    """The number of rows, where the data is indexed."""

    def __init__(self, data: Any, splitter: Splitter, options: LoaderOptions, start: Cursor) -> None:
        self.data, self.info, self.splitter, self.options = data, data_info(data), splitter, options
        self.plan, self.start = options.plan, start
        self.step, self.cursor = 0, start
        self._shares: Generator[Share, None, None] | None = None
        self._next: Share | None = None

    def peek(self) -> Share:
        """This rank's share of the next step. It stays the next until `advance`."""
        if self._next is None:
            shares = self._shares or self._read()
            self._shares = None  # A generator that raises is finished, and must then be made anew.
            with liveness.working("waiting for its data, from a loader worker or a stream"):
                self._next = next(shares)
            self._shares = shares
        return self._next

    def advance(self) -> None:
        """Count the next step as consumed, whether it was applied or skipped."""
        dealt = self.peek().dealt
        self.step, self.cursor, self._next = dealt.step, dealt.cursor, None

    def seek(self, step: int, cursor: Cursor) -> None:
        """Go on with the step after `step`."""
        if self._shares:
            self._shares.close()
        self.step, self.cursor, self._shares, self._next = step, cursor, None, None

    def resize(self, budget: Budget) -> None:
        """Split steps into micro-batches of another size. Rows already taken from an iterable are kept."""
        self.splitter.planner = replace(self.splitter.planner, budget=budget)
        self.stop_workers()
        if self._next:
            self._next = self.splitter.load_step(self._next.dealt)

    @property
    def rows_per_rank(self) -> int:
        """The most rows that a rank gets of a full step."""
        return math.ceil(self.plan.full_batch_size / self.splitter.planner.ranks)

    @property
    def budget(self) -> Budget:
        return self.splitter.planner.budget

    @property
    def micro_batch_size(self) -> int:
        """In rows. A budget of tokens may allow fewer."""
        return self.budget.rows or self.rows_per_rank

    def last_step(self) -> int | None:
        """The step that the run will end with, seen from here, if that can be known."""
        return self.plan.last_step(self.step, self.cursor)

    @property
    def blend(self) -> list[float] | None:
        """The weights that a mixture's sources had in the last step."""
        return self.cursor.get("blend")

    @property
    def is_exhausted(self) -> bool:
        """Whether the data has ended, and cannot be read again."""
        return self.cursor.get("dry", False)

    def identity(self) -> dict[str, Any]:
        """What decides the rows and their order."""
        seed, shuffle = self.options.seed, self.options.shuffle
        return {"seed": seed, "shuffle": shuffle, **(self.info.identity or {}), "rows": self.length}

    @abstractmethod
    def sample(self, limit: int) -> list[Any]:
        """About so many items to try steps on, the longest known first. Every rank calls it, and gets the same."""

    @abstractmethod
    def stop_workers(self) -> None:
        """End what reads ahead. The next `peek` starts it again."""

    @abstractmethod
    def _read(self) -> Generator[Share, None, None]:
        """The shares from the cursor on."""
