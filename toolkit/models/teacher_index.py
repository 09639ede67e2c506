"""The small files of a teacher cache, without which its parts mean nothing.

Each has a gzip copy beside it, which carries a checksum. Where both are lost, the launch proposes the content, and the
parts' checksums tell whether that is what they were made for.
"""

import gzip
import io
import json
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toolkit import liveness, migration
from toolkit.checksums import checked_fields, json_fields, with_checksum
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.files import whole_file
from toolkit.models.teacher_parts import AnswerStore, RowIndex, npy_bytes

FORMAT = 2
TEACHER, ROWS, ENDS = "teacher.json", "rows.json", "ends.npy"


class Description(NamedTuple):
    """What teacher.json holds."""

    fields: dict[str, Any]
    text: bytes

    @classmethod
    def of(cls, fields: dict[str, Any]) -> "Description":
        return cls(fields, with_checksum(fields, indent=1).encode())


class StoredIndex(NamedTuple):
    """What is left of rows.json and ends.npy."""

    digest: str | None
    rows_per_part: int | None
    ends: np.ndarray | None
    is_checked: bool

    def whole(self) -> RowIndex | None:
        if self.digest is None or self.rows_per_part is None or self.ends is None:
            return None
        return RowIndex(self.digest, self.rows_per_part, self.ends)


def is_begun(folder: Path) -> bool:
    return any(folder.glob(f"{TEACHER}*")) or any(folder.glob("*/part-000000.npy"))


def read_description(folder: Path, proposed: dict[str, Any] | None, vocabulary: int) -> Description:
    """`proposed` is what this launch would write, if it has a teacher."""
    path = folder / TEACHER
    own, copy = _original(path), _copy(path)
    _refuse_newer(folder, own, copy)
    text = copy or own
    if fields := checked_fields(text):
        return Description(fields, text)
    candidates = [Description.of(each) for each in (proposed, migration.described_teacher(proposed)) if each]
    if migration.describes_teacher(fields := json_fields(text)):
        if copy or not any(folder.glob("*/*.crc")):  # Or nothing could tell otherwise.
            return Description(fields, text)
        candidates.insert(0, Description(fields, text))
    if candidates and not any(folder.glob("*/part-*.npy")):
        return candidates[0]
    indexes = {each: read_index(each).whole() for each in folder.iterdir() if each.is_dir()}
    for candidate in candidates:
        stores = (AnswerStore(each, index, candidate.fields, vocabulary) for each, index in indexes.items() if index)
        if any(store.is_vouched_for() for store in stores):
            return candidate
    raise UsageError(
        f"{path} is damaged, so it is not known whose answers the cache holds. Give the --teacher.name, "
        "--teacher.top_k and --kd.temperature that it was made with. If you did, restore that file from a "
        "backup, or name a new --teacher.cache."
    )


def _refuse_newer(folder: Path, own: bytes, copy: bytes) -> None:
    """A flipped bit in the number is damage."""
    fields = json_fields(own)
    is_damaged = len(own) == len(copy) and own != copy if copy else "checksum" in fields and not checked_fields(own)
    for number in (json_fields(copy).get("format"), None if is_damaged else fields.get("format")):
        if isinstance(number, int) and number > FORMAT:
            raise UsageError(f"{folder} has teacher cache format {number}; this version reads {FORMAT}. Upgrade.")


def read_index(folder: Path) -> StoredIndex:
    rows, ends = _copy(folder / ROWS), _copy(folder / ENDS)
    fields = json_fields(rows or _original(folder / ROWS))
    digest, size = fields.get("digest"), fields.get("rows per part")
    return StoredIndex(
        digest if isinstance(digest, str) else None,
        size if isinstance(size, int) and size > 0 else None,
        _ends(ends or _original(folder / ENDS)),
        is_checked=bool(rows and ends),
    )


def _ends(content: bytes) -> np.ndarray | None:
    try:
        ends = np.load(io.BytesIO(content))
    except Exception:  # A damaged header fails in the tokenizer, the parser or the allocation.
        return None
    is_sane = ends.dtype == "<i8" and ends.ndim == 1 and len(ends) > 1 and not ends[0] and (np.diff(ends) >= 0).all()
    return ends if is_sane else None


def open_store(
    folder: Path, teacher: Mapping[str, Any], vocabulary: int, digest: str, count: Callable[[], RowIndex] | None
) -> AnswerStore:
    """`digest` is that of this launch's rows, and `count` indexes them. The store may turn out to be for others."""
    stored = read_index(folder)
    is_for_these = digest in (stored.digest, folder.name.partition("-")[2])
    if index := stored.whole():
        store = AnswerStore(folder, index, teacher, vocabulary)
        if stored.is_checked or store.is_vouched_for():
            return store
        # Where the result cannot be stored, counting the rows at every launch would take too long.
        if store.without_checksums() and not (count and is_for_these and os.access(folder, os.W_OK)):
            return store
    if count:
        counted = count()
        sizes = dict.fromkeys(filter(None, (stored.rows_per_part, counted.rows_per_part)))
        stores = [AnswerStore(folder, counted._replace(rows_per_part=size), teacher, vocabulary) for size in sizes]
        if vouched := [store for store in stores if store.is_vouched_for()]:
            return vouched[0]
        if is_for_these or not any(folder.glob("part-*.npy")):
            return max(stores, key=lambda store: len(store.parts) - len(store.misfits()) - len(store.absent()))
    raise lost_index(folder)


def lost_index(folder: Path) -> UsageError:
    return UsageError(
        f"{ROWS} or {ENDS} in {folder} is damaged, so it is not known which rows its answers are for. Give the data "
        "that it was made for. If you did, restore those files from a backup, or name a new --teacher.cache."
    )


def index_files(index: RowIndex) -> dict[str, bytes]:
    fields = {"digest": index.digest, "rows per part": index.rows_per_part}
    return {ROWS: json.dumps(fields).encode(), ENDS: npy_bytes(index.ends)}


def with_copies(files: Mapping[str, bytes]) -> dict[str, bytes]:
    return {**files, **{f"{name}.gz": _packed(content) for name, content in files.items()}}


def restore(folder: Path, files: Mapping[str, bytes]) -> None:
    """Let each file and its copy hold what is now known to be right. A launch can do without, where that fails."""
    for name, content in files.items():
        path, copy = folder / name, folder / f"{name}.gz"
        wrong = {path: content} if _original(path) != content else {}
        if _copy(path) != content:
            wrong[copy] = _packed(content)
        for each, right in wrong.items():
            if each == path or each.exists():
                log.warning("%s is damaged, and what it held has been recovered.", each)
            with suppress(OSError), whole_file(each) as draft:
                draft.write_bytes(right)
        liveness.progress()


def _packed(content: bytes) -> bytes:
    return gzip.compress(content, compresslevel=1, mtime=0)


def _original(path: Path) -> bytes:
    """Empty if it is gone."""
    with suppress(FileNotFoundError):
        return path.read_bytes()
    return b""


def _copy(path: Path) -> bytes:
    """Empty if it is gone or damaged."""
    with suppress(gzip.BadGzipFile, EOFError, zlib.error):
        return gzip.decompress(_original(path.with_name(f"{path.name}.gz")))
    return b""
