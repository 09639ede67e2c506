"""The token cache: built once for a content, tokenizer and settings, then memory-mapped."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import fields
from itertools import count, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from toolkit.console import log
from toolkit.data.config import ReadConfig
from toolkit.data.digests import shard_digests, verify_copy
from toolkit.data.readers.sources import Source
from toolkit.drafts import drafting, publish, remove_abandoned
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint

FORMAT = 2
META = "meta.json"

Build = Callable[[Path], dict[str, Any]]
"""Fills a draft folder, and returns what to note about it."""


def cached(folder: Path, build: Build, sources: Sequence[Source], cache: Path) -> Path:
    """A folder that `build` fills from `sources` if no one has. Ranks and jobs that come at once wait for the first.

    It is shared between users only where everyone may read those sources.
    """
    access = Access.to_all(source.access for source in sources)
    if not access.everyone:
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")
    remove_abandoned(folder.parent)

    def verify_and_build(draft: Path) -> dict[str, Any]:
        for source in sources:
            verify_copy(source, cache)
        access.restrict(draft)
        return build(draft)

    try:
        while not (found := _whole_version(folder)):
            folder.parent.mkdir(parents=True, exist_ok=True)
            with drafting(folder, lambda: _whole_version(folder) is not None) as draft:
                if draft and (found := _built(draft, folder, verify_and_build)):
                    break
    except OSError as error:
        raise UsageError(f"The cache {folder} cannot be written: {error}. Choose another --data.cache_dir.") from None
    return found


def _versions(folder: Path) -> Iterator[Path]:
    """A damaged folder is built again under the next name. A running job may have mapped its files."""
    yield folder
    yield from (folder.with_name(f"{folder.name}.{number}") for number in count(1))


def _whole_version(folder: Path) -> Path | None:
    """The one after a gap counts too, since the user may have deleted a damaged one."""
    for version, following in pairwise(_versions(folder)):
        if _is_whole(version):
            return version
        if not (version.exists() or following.exists()):
            break
    return None


def _built(draft: Path, folder: Path, build: Build) -> Path | None:
    """None if the draft was deleted, as it is when this process has been stopped for long."""
    if folder.exists():
        log.warning("The cache in %s is damaged, and is built again. Delete it once no run uses it.", folder)
    try:
        meta = build(draft)
        sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
        (draft / META).write_text(json.dumps({"format": FORMAT, **meta, "sizes": sizes}))
        return next(version for version in _versions(folder) if publish(draft, version) or _is_whole(version))
    except OSError:
        if draft.exists():
            raise
        return None


class Entry:
    """What a folder of the cache holds. A loader worker receives only its path, and maps the arrays itself."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.meta: dict[str, Any] = json.loads((folder / META).read_bytes())
        self._arrays: dict[str, np.ndarray] = {}

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path]]:
        return Entry, (self.folder,)

    def array(self, name: str, dtype: DTypeLike) -> np.ndarray:
        """A read-only mapping. Unlike `numpy.memmap` it holds no descriptor, of which a process has few."""
        if name not in self._arrays:
            with pa.memory_map(str(self.folder / f"{name}.bin")) as file:
                self._arrays[name] = np.frombuffer(file.read_buffer(), dtype)
        return self._arrays[name]


def _is_whole(folder: Path) -> bool:
    try:
        sizes = json.loads((folder / META).read_bytes())["sizes"]
        return all((folder / name).stat().st_size == size for name, size in sizes.items())
    except (OSError, ValueError, KeyError):
        return False


def reading_settings(config: ReadConfig) -> dict[str, Any]:
    """Those that differ from the defaults, so that a setting added later leaves every key as it is."""
    usual = ReadConfig()
    names = [field.name for field in fields(ReadConfig) if field.name not in ("config", "split")]
    return {name: getattr(config, name) for name in names if getattr(config, name) != getattr(usual, name)}


def content_key(source: Source, cache: Path) -> str:
    return fingerprint(FORMAT, shard_digests(source, cache), reading_settings(source.config))
