"""How a teacher cache of format 1 knew its teacher and its rows."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit.console import quietly
from toolkit.files import fingerprint
from toolkit.loader.data import data_info
from toolkit.migration.examples import BY_PLACE, MISREAD, Trait

_TEACHER_FIELDS: dict[str, type | tuple[type, ...]] = {
    "format": int,
    "name": str,
    "teacher": (str, type(None)),
    "tokenizer": str,
    "temperature": (int, float),
    "top_k": int,
}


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


def has_checksums(teacher: Mapping[str, Any]) -> bool:
    """Whether every part of a cache with this teacher.json was written with checksums."""
    return teacher["format"] > 1


def describes_teacher(fields: Mapping[str, Any]) -> bool:
    """Whether these could be the fields of a teacher.json of format 1, which has no checksum."""
    has_types = all(name in fields and isinstance(fields[name], kind) for name, kind in _TEACHER_FIELDS.items())
    return has_types and fields["format"] == 1 and fields["top_k"] > 0


def described_teacher(fields: Mapping[str, Any] | None) -> dict[str, Any] | None:
    """What format 1 stored of today's teacher.json."""
    return {name: fields[name] for name in _TEACHER_FIELDS} | {"format": 1} if fields else None


def are_plausible(answers: np.ndarray, vocabulary: int) -> bool:
    """What can be told of a part without checksums: each target's probabilities add up to one."""
    with np.errstate(all="ignore"):
        totals = np.exp(answers["log_probs"].astype(np.float32)).sum(axis=1)
        return bool((abs(totals - 1) < 0.02).all() and (answers["ids"] < vocabulary).all())


class CachedRows(NamedTuple):
    """How the rows of a teacher cache of format 1 relate to today's."""

    data: Any
    """What to train on."""
    answered: Any
    """The data as the cache has answers for it."""
    right: np.ndarray | None
    """Which answers for the training rows hold. None if all do."""
    text_was_misread: bool


def cached_rows(
    data: Any, digest: str, ends: np.ndarray | None, digest_of_rows: Callable[[Any], str]
) -> CachedRows | None:
    """For today's prepared `data`, and the `digest` and `ends` of the cache's training rows. None if they are others.

    Examples keep today's form and are looked up one by one. Text is divided as the cache has it, since another cut
    would change all rows after it. Where text was misread, its rows are looked up one by one too.
    """
    origin: Any = data_info(data.train).origin
    if origin is None:
        return CachedRows(data, data, None, False) if digest == digest_of_rows(data.train) else None
    if data_info(data.train).seq_len is None:
        with quietly():
            then = origin.again(BY_PLACE, special_tokens=True)
        if digest == _training_rows_digest(then.train.identity):
            return CachedRows(data, then, None, False)
        right = None if ends is None else _rows_read_right(then.train, ends)
        return None if right is None else CachedRows(data, then, right, False)
    if not origin.holdouts.places:
        with quietly():
            data = origin.again(BY_PLACE)
    if digest != _training_rows_digest(data.train.identity):
        return None
    if misread := data.train.origin.misread:
        return CachedRows(data, misread(), None, True)
    return CachedRows(data, data, None, False)


def _training_rows_digest(identity: Mapping[str, Any]) -> str:
    """The name that a teacher cache of format 1 has for a set of training rows."""
    unit = "tokens" if "seq_len" in identity else "examples"
    sources = [f"{source['size']:,} {unit}, {source['digest']}" for source in identity["sources"]]
    return fingerprint({**{key: identity[key] for key in identity.keys() & {"seq_len"}}, "sources": sources})


def _rows_read_right(train: Any, ends: np.ndarray) -> np.ndarray | None:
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
