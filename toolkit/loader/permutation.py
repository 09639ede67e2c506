"""A seeded permutation that can be read at any position, in either direction, with no table in memory.

A Feistel network permutes the numbers of the next even bit width; one that lands past the end goes through again.
"""

import numpy as np

from toolkit.seeds import derive

_ROUNDS = 8


def permute(positions: np.ndarray, length: int, seed: int | None) -> np.ndarray:
    """The values at `positions` of a permutation of range(length). With no seed, it leaves them in order."""
    return positions if seed is None else _walk(positions, length, seed, backwards=False)


def positions_of(values: np.ndarray, length: int, seed: int | None) -> np.ndarray:
    """The inverse of `permute`."""
    return values if seed is None else _walk(values, length, seed, backwards=True)


def _walk(numbers: np.ndarray, length: int, seed: int, backwards: bool) -> np.ndarray:
    half = max(2, ((length - 1).bit_length() + 1) // 2)
    keys = [np.uint64(derive(seed, index)) for index in range(_ROUNDS)]

    def mix(part: np.ndarray, key: np.uint64) -> np.ndarray:
        mixed = (part + key) * 0x9E3779B97F4A7C15
        return ((mixed ^ (mixed >> 29)) * 0xBF58476D1CE4E5B9) >> (64 - half)

    values = numbers.astype(np.uint64)
    outside = np.ones(len(values), dtype=bool)
    while outside.any():
        left, right = values[outside] >> half, values[outside] & (2**half - 1)
        if backwards:
            for key in reversed(keys):
                left, right = right ^ mix(left, key), left
        else:
            for key in keys:
                left, right = right, left ^ mix(right, key)
        values[outside] = (left << half) | right
        outside = values >= length
    return values.astype(np.int64)
