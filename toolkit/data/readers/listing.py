"""The files under a folder or a glob, through links to other folders too."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import TypeVar

from fsspec import AbstractFileSystem
from fsspec.asyn import AsyncFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import glob_translate

from toolkit.distributed.once import once
from toolkit.errors import UsageError
from toolkit.urls import without_secrets

T = TypeVar("T")

Listing = dict[str, int | None]
"""Each file's size by its path. None where it must be asked for, as a link's."""


def is_remote(fs: AbstractFileSystem) -> bool:
    """Whether it is a server's, and so the same for every host. An archive's or one in memory is not."""
    return isinstance(fs, AsyncFileSystem) or fs.protocol == "hf"


def ask(fs: AbstractFileSystem, method: Callable[[str], T], path: str) -> T:
    """`method(path)`. One process asks a server for all, unless the answer could hold a secret of the path."""
    if not is_remote(fs) or without_secrets(path) != path:
        return method(path)
    return once([method.__name__, fs.unstrip_protocol(path)], lambda: method(path))


def in_folder(fs: AbstractFileSystem, folder: str) -> Listing:
    if isinstance(fs, LocalFileSystem):
        return dict.fromkeys(_walk(folder, None))

    def find(folder: str) -> Listing:
        return {path: info["size"] for path, info in fs.find(folder, detail=True).items()}

    return ask(fs, find, folder)


def glob_root(pattern: str) -> str:
    return str(PurePosixPath(re.split(r"[*?\[]", pattern)[0] + "x").parent)


def matching(fs: AbstractFileSystem, pattern: str) -> Listing:
    def glob(pattern: str) -> Listing:
        found = fs.glob(pattern, detail=True)
        return {path: info["size"] for path, info in found.items() if info["type"] != "directory"}

    if not isinstance(fs, LocalFileSystem):
        return ask(fs, glob, pattern)
    if not Path(root := glob_root(pattern)).is_dir():
        return {}
    levels = None if "**" in pattern else PurePosixPath(pattern).relative_to(root).parts
    return dict.fromkeys(filter(re.compile(glob_translate(pattern)).match, _walk(root, levels)))


def _walk(root: str, parts: tuple[str, ...] | None) -> list[str]:
    """Each folder is entered once, by its own name if it has one here. `parts` has a pattern for each level."""
    files: list[str] = []
    top = Path(root).resolve()
    folders, linked, seen = [(root, 0)], list[tuple[str, int]](), set(top.parents)
    while folders or linked:
        folder, depth = folders.pop() if folders else linked.pop(0)
        if (place := Path(folder).resolve()) in seen:
            continue
        seen.add(place)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except PermissionError:
            if any(part.startswith((".", "lost+found")) for part in Path(folder).relative_to(root).parts):
                continue
            raise
        for entry in entries:
            if not _is_folder(entry):
                files.append(entry.path)
            elif parts is None or (depth + 1 < len(parts) and re.match(glob_translate(parts[depth]), entry.name)):
                (linked if entry.is_symlink() else folders).append((entry.path, depth + 1))
    return files


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:  # A link that leads to itself.
        return False


def refuse_unfetched(path: str, name: str) -> None:
    """A local file that is not there, where something says that it should be."""
    file = Path(path)
    if file.exists():
        return
    if file.is_symlink():
        remedy = "Fetch it with git annex get." if "/annex/objects/" in str(file.readlink()) else "Fix the link."
        raise UsageError(f"{name} is a link to {file.readlink()}, which is not there. {remedy}")
    if file.with_name(f"{file.name}.dvc").exists():
        raise UsageError(f"{name} is not there, only its DVC pointer. Fetch it with dvc pull.")
