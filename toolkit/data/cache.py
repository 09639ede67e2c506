"""The token cache: built once for a content, tokenizer and settings, then memory-mapped."""

import json
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from filelock import FileLock, Timeout
from numpy.typing import DTypeLike

from toolkit.console import log
from toolkit.data.config import ReadConfig
from toolkit.data.readers.sources import Source, reading
from toolkit.errors import UsageError
from toolkit.files import Access, fingerprint, whole_folder

FORMAT = 2
META = "meta.json"


def cached(folder: Path, build: Callable[[Path], dict[str, Any]], access: Access) -> Path:
    """A folder that `build` fills if no one has. Ranks and jobs that come at once wait for the first.

    It is shared between users only where everyone has `access` to what it is made from.
    """
    if not access.everyone:
        folder = folder.with_name(f"{folder.name}-{os.getuid()}")
    if _is_whole(folder):
        return folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder.with_suffix(".lock"))
        try:
            lock.acquire(timeout=2)
        except Timeout:
            log.info("Waiting for another process to prepare the data.")
            lock.acquire()
        try:
            if not _is_whole(folder):
                if folder.exists():
                    log.warning("The cache in %s is damaged, and is built again.", folder)
                with whole_folder(folder) as draft:
                    access.restrict(draft)
                    meta = build(draft)
                    sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
                    (draft / META).write_text(json.dumps({"format": FORMAT, **meta, "sizes": sizes}))
        finally:
            lock.release()
    except OSError as error:
        raise UsageError(f"The cache {folder} cannot be written: {error}. Choose another --data.cache_dir.") from None
    return folder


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
    digests = []
    for shard in source.shards:
        with reading(shard, source.config):
            digests.append(shard.digest(cache))
    return fingerprint(FORMAT, digests, reading_settings(source.config))
