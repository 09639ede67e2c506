"""The difference between two arms that were scored on the same rows, with the same seeds."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats


class Difference(NamedTuple):
    mean: float
    low: float
    high: float

    def text(self, digits: int) -> str:
        return f"{self.mean:+.{digits}f} ({self.low:+.{digits}f} to {self.high:+.{digits}f})"


def difference(first: ArrayLike, second: ArrayLike, sizes: ArrayLike | None = None) -> Difference:
    """The first arm's score less the second's, with a 95% interval for other rows and other seeds.

    Each arm has (seeds, rows) of sums, and a score is their total over that of the rows' `sizes`. The two variances are
    added, with Welch's degrees of freedom. With one seed, the interval is for other rows alone.
    """
    gaps = np.asarray(first, float) - np.asarray(second, float)
    sizes = np.ones(gaps.shape[1]) if sizes is None else np.asarray(sizes, float)
    by_seed = gaps.sum(axis=1) / sizes.sum()
    mean = float(by_seed.mean())
    by_row = (gaps.mean(axis=0) - mean * sizes) / sizes.mean()
    parts = [(values.var(ddof=1) / len(values), len(values) - 1) for values in (by_row, by_seed) if len(values) > 1]
    if not (variance := sum(part for part, _ in parts)):
        return Difference(mean, mean, mean)
    freedom = variance**2 / sum(part**2 / degrees for part, degrees in parts)
    half = float(stats.t.ppf(0.975, freedom) * np.sqrt(variance))
    return Difference(mean, mean - half, mean + half)
