"""Recognise rows by their content."""

import hashlib
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

from toolkit import seeds

IN_MEMORY_ROWS, LOADED_ROWS = 20_000, 64  # How many rows stand for data that has more.


def rows_digest(rows: Iterable[Any], before: str = "", floats: bool = True) -> str:
    """Of rows in their order, after those whose digest is `before`."""
    for row in rows:
        digest = hashlib.blake2b(before.encode(), digest_size=8)
        _add(digest, row, floats)
        before = digest.hexdigest()
    return before


def _add(digest: Any, value: Any, floats: bool) -> None:
    """Floats are rounded, since another machine's last bits may differ."""
    if isinstance(value, np.ndarray | np.generic):
        value = torch.tensor(value) if value.dtype.kind in "biuf" else value.tolist()
    if isinstance(value, Tensor) and value.layout == torch.strided:
        if not (value.is_floating_point() or value.is_complex()):
            digest.update(value.cpu().numpy().tobytes())
        elif floats:
            digest.update(f"{float(value.detach().real.float().mean()):.3g} {float(value.abs().mean()):.3g}".encode())
    elif isinstance(value, Mapping):
        _add(digest, [value[key] for key in sorted(value, key=str)], floats)
    elif isinstance(value, list | tuple) and not set(map(type, value)) <= {int, str}:
        for item in value:
            _add(digest, item, floats)
    elif isinstance(value, str | bytes | int | list | tuple):
        digest.update(repr(value).encode())
    elif isinstance(value, float) and floats:
        digest.update(f"{value:.3g}".encode())


def ends_digest(batches: list[Any]) -> str:
    """Of the first and the last row as batches, to their every value."""
    digest = hashlib.sha256()
    for leaf in tree_leaves(batches):
        if isinstance(leaf, Tensor):  # Rounded, since another machine's last bits may differ.
            digest.update(leaf.detach().to("cpu", torch.bfloat16).float().numpy().tobytes())
        elif isinstance(leaf, str | int):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()[:12]


def sample_digest(data: Any, length: int) -> str:
    """Of indexed data, at a cost that does not grow with it: rows at even steps, and the floats of a few of them."""

    def every(most: int) -> Iterable[Any]:
        step = max(1, length // most)
        return (
            islice(data, 0, None, step)
            if isinstance(data, list | tuple)
            else map(data.__getitem__, range(0, length, step))
        )

    with seeds.seeded(0):
        digest = rows_digest(every(LOADED_ROWS))
        if isinstance(data, list | tuple | Tensor | np.ndarray | TensorDataset) or hasattr(data, "column_names"):
            digest = rows_digest(every(IN_MEMORY_ROWS), digest, floats=False)
    return digest
