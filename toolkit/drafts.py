"""Build a folder that several processes want, on a file system whose locks may not work.

A builder makes a marker, `.NAME.0.partial`, since making a folder is atomic everywhere. Its draft lies in there under a
name of its own. The marker only spares others the same work: two builders at once never touch each other's files.
"""

import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from toolkit import liveness
from toolkit.console import log
from toolkit.files import machine, own_name, seal, sync
from toolkit.heartbeat import Listener, beating

_ABANDONED = 3600.0  # Seconds without a change after which a draft is deleted. No two clocks differ by as much.
_OWNER = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<process>\d+)-[0-9a-f]{8}")


@contextmanager
def drafting(path: Path, is_done: Callable[[], bool]) -> Iterator[Path | None]:
    """Wait while another process works on `path`. Yield None if it `is_done` by then, or else an empty draft."""
    silent: list[Path] = []
    for number in count():
        marker = path.with_name(f".{path.name}.{number}.partial")
        if _take(marker, is_done):
            break
        if is_done():
            yield None
            return
        silent.append(marker)
    draft = marker / own_name()
    try:
        draft.mkdir(parents=True)
        with beating(lambda: os.utime(marker)):
            yield None if is_done() else draft
        if is_done():  # Should one of their builders wake, it will use this result.
            for each in silent:
                _remove(each, _drafts_in(each))
    finally:
        _remove(marker, [draft])


def _take(marker: Path, is_done: Callable[[], bool]) -> bool:
    """False once the work is done, or the marker's builder has gone silent."""
    listener, has_said = Listener(), False
    while not is_done():
        _remove_if_abandoned(marker)
        with suppress(FileExistsError):
            marker.mkdir()
            return True
        if listener.is_silent(_last_beat(marker)):
            log.warning("The process that made %s has gone silent, so its work is done again.", marker)
            break
        if listener.waited > 2 and not has_said:
            log.info("Waiting for another process to prepare the data.")
            has_said = True
        liveness.progress()  # The builder lives, and shows its own progress.
        listener.pause()
    return False


def _last_beat(marker: Path) -> int | None:
    _drafts_in(marker)  # NFS asks its server for a folder's times only when the folder is opened.
    with suppress(OSError):
        return marker.stat().st_mtime_ns
    return None


def publish(draft: Path, path: Path) -> bool:
    """Give a filled draft its name. False if another has that name, which is never replaced: it may have readers."""
    for written in (*draft.rglob("*"), draft):
        seal(written)
        liveness.progress()
    try:
        draft.rename(path)
    except OSError:
        if draft.exists() and path.exists():
            return False
        raise
    sync(path.parent)
    return True


def remove_abandoned(folder: Path) -> None:
    """Delete what killed writers have left in a folder."""
    with suppress(OSError):
        for path in folder.glob(".*.partial"):
            _remove_if_abandoned(path)


def _remove_if_abandoned(path: Path) -> None:
    """`path` is a marker, or the draft of a single file."""
    with suppress(OSError):
        drafts = _drafts_in(path)
        is_old = time.time() - max(each.stat().st_mtime for each in (path, *drafts)) > _ABANDONED
        if path.is_file() and (is_old or _has_died(path)):
            path.unlink()
        elif is_old or (drafts and all(map(_has_died, drafts))):
            _remove(path, drafts)


def _has_died(draft: Path) -> bool:
    """That is known only of a process on this machine."""
    owner = _OWNER.search(draft.name)
    if not owner or owner["machine"] != machine():
        return False
    try:
        os.kill(int(owner["process"]), 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _drafts_in(marker: Path) -> list[Path]:
    with suppress(OSError):
        return list(marker.iterdir())
    return []


def _remove(marker: Path, drafts: list[Path]) -> None:
    """Each draft first loses its name, so that a builder which still lives cannot publish what is left of it."""
    for draft in drafts:
        with suppress(OSError):
            removed = draft.rename(draft.with_suffix(".removed"))
            if removed.is_dir():
                shutil.rmtree(removed)
            else:
                removed.unlink()
    with suppress(OSError):
        marker.rmdir()
