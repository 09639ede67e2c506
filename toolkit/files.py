"""Writes that survive a kill or a power cut: whole, or not at all."""

import hashlib
import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

from toolkit import liveness
from toolkit.access import take_access


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def seal(path: Path) -> None:
    """Flush a new file, and let those who can read its folder read it: safetensors makes its files private."""
    if path.is_file():
        path.chmod(path.parent.stat().st_mode & 0o666)
    sync(path)


def write_atomically(path: Path, text: str) -> None:
    with whole_file(path) as draft:
        draft.write_text(text, encoding="utf-8")


@cache
def machine() -> str:
    """The same for those processes that know each other by their ids. Containers may share a host's name."""
    marks = [socket.gethostname()]
    with suppress(OSError):
        marks += [Path("/proc/sys/kernel/random/boot_id").read_text(), str(Path("/proc/self/ns/pid").readlink())]
    return fingerprint(marks)[:8]


def own_name() -> str:
    """For a draft. No other writer has it, on any host, and it tells whose the draft is."""
    return f"{machine()}-{os.getpid()}-{secrets.token_hex(4)}"


@contextmanager
def whole_file(path: Path, replaces: bool = True) -> Iterator[Path]:
    """Yield a draft that takes the name `path` once the block has written it.

    Unless it `replaces`, a file that has the name by then stays, since it may have readers.
    """
    draft = path.with_name(f".{path.name}.{own_name()}.partial")
    try:
        draft.touch()
        take_access(draft, like=path)
        yield draft
        sync(draft)
        if not replaces:
            with suppress(OSError):  # The name is taken, or the file system has no links.
                path.hardlink_to(draft)
        if replaces or not path.exists():
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    sync(path.parent)


@contextmanager
def whole_folder(path: Path, earlier: Path | None = None) -> Iterator[Path]:
    """Yield a draft folder that takes the place of `path`, with its access, once the block has filled it.

    What was there is moved to `earlier`, or else deleted. One writer at a time.
    """
    draft = path.with_name(f".{path.name}.partial")
    replaced = path.with_name(f".{path.name}.replaced")
    for leftover in (draft, replaced):
        shutil.rmtree(leftover, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        take_access(draft, like=path)
        yield draft
        for written in (*draft.rglob("*"), draft):
            seal(written)
        if path.exists():
            (earlier or replaced).parent.mkdir(exist_ok=True)
            path.rename(earlier or replaced)
        draft.rename(path)
        sync(path.parent)
    finally:
        for leftover in (draft, replaced):
            shutil.rmtree(leftover, ignore_errors=True)


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        while block := file.read(2**20):
            digest.update(block)
            liveness.progress()
    return digest.hexdigest()


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "toolkit"


def fingerprint(*parts: object) -> str:
    """A short digest of JSON values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
