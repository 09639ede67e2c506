"""How a teacher cache of format 1 knew its teacher and its rows."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from toolkit.files import fingerprint
from toolkit.migration.examples import MISREAD, Trait


def sampled_files(folder: Path) -> str:
    """How format 1 knows a teacher's folder: by 256 samples of each file of weights."""
    samples = []
    for path in sorted(path for path in folder.iterdir() if path.suffix in (".safetensors", ".bin")):
        size, pieces = path.stat().st_size, []
        with path.open("rb") as file:
            for offset in range(0, size, max(1, size // 256)):
                file.seek(offset)
                pieces.append(file.read(64).hex())
        samples.append(pieces)
    return fingerprint(samples)


def training_rows_digest(identity: Mapping[str, Any]) -> str:
    """The name that a teacher cache of format 1 has for a set of training rows."""
    unit = "tokens" if "seq_len" in identity else "examples"
    sources = [f"{source['size']:,} {unit}, {source['digest']}" for source in identity["sources"]]
    return fingerprint({**{key: identity[key] for key in identity.keys() & {"seq_len"}}, "sources": sources})


def rows_read_right(train: Any, ends: np.ndarray) -> np.ndarray | None:
    """Which of a mixture's examples have the tokens that format 1 gave them. None if a cache is not of these examples.

    Such a cache holds no tokens, but `ends` tells how many targets each row had.
    """
    right, counts = [], []
    for part in train.parts:
        is_right = np.ones(len(part.stored) + 1, bool)
        is_right[part.stored.rows_with(MISREAD & ~Trait.SPELT_SPECIAL_TOKEN)] = False
        right.append(part.own(is_right[:-1]))
        counts += [int((part[index]["targets"] >= 0).sum()) for index in range(len(part))]
    mask = np.concatenate(right)
    if len(mask) != len(ends) - 1 or mask.all() or (np.diff(ends) != counts)[mask].any():
        return None
    return mask
