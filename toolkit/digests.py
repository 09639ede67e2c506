"""Digests of files. Reading them at every start could take hours, so a digest stands while its files are untouched."""

import hashlib
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from toolkit.checksums import checked_fields, with_checksum
from toolkit.console import log
from toolkit.drafts import drafting
from toolkit.files import fingerprint, sha256, write_atomically

WORTH_REMEMBERING = 2**24  # Bytes.
TICK = 2.0  # Seconds within which a file system may give two edits the same time.
_WORTH_WAITING = 2**30
_BLOCK = 4096


class Stamp(NamedTuple):
    """It changes with every edit of a file."""

    path: str
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, path: Path) -> "Stamp":
        stat = path.stat()
        return cls(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def file_digest(path: Path, notes: Path) -> str:
    stamp = Stamp.of(path)
    return while_untouched([stamp], notes / fingerprint(*stamp), lambda: sha256(path))


def while_untouched(stamps: Sequence[Stamp], note: Path, compute: Callable[[], str]) -> str:
    """What `compute` reads from some files. The name of its `note` must depend on their stamps."""
    size = sum(stamp.size for stamp in stamps)
    if size <= WORTH_REMEMBERING:
        return compute()
    if time.time() - max(stamp.changed for stamp in stamps) / 1e9 <= TICK:
        if size < _WORTH_WAITING:
            return compute()
        time.sleep(TICK)
    return remembered(note, compute)


def remembered(note: Path, compute: Callable[[], str]) -> str:
    """Of the processes that come at once, one computes it. Each does where the note cannot be written."""
    if (text := _noted(note)) is not None:
        return text
    if note.exists():
        log.warning("The remembered digest %s is damaged, and is computed again.", note, extra={"from_any_rank": True})
    with ExitStack() as stack:
        with suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(drafting(note, lambda: _noted(note) is not None))
        if (text := _noted(note)) is None:
            text = compute()
            with suppress(OSError):
                write_atomically(note, with_checksum({"digest": text}))
    return text


def _noted(note: Path) -> str | None:
    with suppress(OSError):
        return (checked_fields(note.read_bytes()) or {}).get("digest")
    return None


def sampled_blocks(path: Path, blocks: int) -> str:
    """A digest of so many blocks at even steps, from the first to the last."""
    last = max(0, path.stat().st_size - _BLOCK)
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for number in range(blocks):
            file.seek(last * number // max(1, blocks - 1))
            digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:24]
