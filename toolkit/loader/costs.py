"""What a row tells the planner of itself, and what rows cost together."""

import struct
import zlib
from collections.abc import Sequence
from enum import Enum, auto

import numpy as np

_LEVELS = [round(32 * 2 ** (level / 2)) for level in range(16)]

SIZE = np.dtype([("sides", "<u4", 2), ("repeated", "<u4"), ("openings", "<u2", len(_LEVELS))])
"""Of one row. `sides` has its tokens; the second is for a target or a rejected answer, which is padded by itself.
`repeated` counts those that begin both sides. `openings` has a digest of its first tokens at growing lengths, so that a
shared prefix is known without reading any row."""


Sides = tuple[int, int]


class Costing(Enum):
    """What a task pays for in a micro-batch."""

    PADDED = auto()
    """For each row as much as for the longest."""
    PACKED = auto()
    """For each row's own tokens."""
    SHARED = auto()
    """The same, with a prefix that rows share counted once."""


def size_of(first: int, second: int = 0, repeated: int = 0, ids: np.ndarray | None = None) -> bytes:
    """An item of `SIZE`. Give the `ids` of a row that may share a prefix."""
    openings, content, digest, done = [0] * len(_LEVELS), b"" if ids is None else ids.astype("<u4").tobytes(), 0, 0
    for level, tokens in enumerate(_LEVELS):
        if 4 * tokens > len(content):
            break
        digest, done = zlib.crc32(content[done : 4 * tokens], digest), 4 * tokens
        openings[level] = digest % 0xFFFF + 1  # 0 stands for a row that is shorter.
    return struct.pack(f"<3I{len(_LEVELS)}H", first, second, repeated, *openings)


def sizes_of(sides: Sequence[Sides]) -> np.ndarray:
    """Of rows of which only the tokens are known."""
    sizes = np.zeros(len(sides), SIZE)
    sizes["sides"] = np.reshape(sides, (-1, 2))
    return sizes


class Costs:
    """Of one step's rows. A family is a set of them that share more tokens than all do; number 0 is for the rest."""

    def __init__(self, sizes: np.ndarray, costing: Costing) -> None:
        self.sides, self.is_padded = sizes["sides"].astype(np.int64), costing is Costing.PADDED
        self.tokens = self.sides.sum(axis=1)
        self.families, self.prefixes, self.common = np.zeros(len(sizes), np.int64), np.zeros(1, np.int64), 0
        self.own = self.tokens
        """Of each row, the tokens that it shares with none."""
        if costing is Costing.SHARED and len(sizes):
            self._find_families(sizes["openings"])
            self.own = np.maximum(1, self.tokens - sizes["repeated"] - self.common - self.prefixes[self.families])

    def _find_families(self, openings: np.ndarray) -> None:
        order = np.lexsort(openings.T[::-1])
        alike = (openings[order[1:]] == openings[order[:-1]]) & (openings[order[1:]] > 0)
        shared = np.append(0, _LEVELS)[alike.cumprod(axis=1).sum(axis=1)]  # By each row with the next.
        self.common = int(shared.min()) if len(shared) else 0
        edges = np.diff(np.concatenate([[0], shared > self.common, [0]])).nonzero()[0].reshape(-1, 2)
        for family, (first, last) in enumerate(edges, 1):
            self.families[order[first : last + 1]] = family
        self.prefixes = np.array([0, *(shared[first:last].min() - self.common for first, last in edges)])

    def memory(self, rows: Sequence[int]) -> int:
        """The tokens that a budget counts: with padding, and with a shared prefix once for each row."""
        sides = self.sides[list(rows)]
        return int(len(rows) * sides.max(axis=0).sum() if self.is_padded else sides.sum())

    def work(self, rows: Sequence[int]) -> int:
        """The tokens that go through the model."""
        if self.is_padded:
            return self.memory(rows)
        return int(self.common + self.own[list(rows)].sum() + self.prefixes[np.unique(self.families[list(rows)])].sum())
