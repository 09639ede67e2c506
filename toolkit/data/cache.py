"""The token cache: built once for a content, tokenizer and settings, then memory-mapped."""

import hashlib
import json
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import fields
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock, Timeout

from toolkit.console import count, interactive, log, progress_bar
from toolkit.data.config import ReadConfig
from toolkit.data.documents import Encoder, Part, batched
from toolkit.data.records import Omissions
from toolkit.data.sources import Source, reading
from toolkit.errors import UsageError
from toolkit.files import fingerprint, whole_folder

FORMAT = 1
META = "meta.json"

T = TypeVar("T")
U = TypeVar("U")


def cached(folder: Path, build: Callable[[Path], dict[str, Any]]) -> Path:
    """`folder`, which `build` fills if no one has. Ranks and jobs that come at once wait for the first."""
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
                    meta = build(draft)
                    sizes = {path.name: path.stat().st_size for path in draft.iterdir()}
                    (draft / META).write_text(json.dumps({"format": FORMAT, **meta, "sizes": sizes}))
        finally:
            lock.release()
    except OSError as error:
        raise UsageError(f"The cache {folder} cannot be written: {error}. Choose another --data.cache_dir.") from None
    return folder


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


class Tokens:
    """A source's documents, end to end. Loader workers receive only the path, and map the files themselves."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.meta = folder, json.loads((folder / META).read_bytes())

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokens, (self.folder,)

    @cached_property
    def ids(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "tokens.bin", self.meta["dtype"], "r"))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.asarray(np.memmap(self.folder / "starts.bin", "<i8", "r"))

    @property
    def omitted(self) -> Omissions:
        return Omissions(counts=Counter(self.meta["losses"]), first_broken=self.meta["first_broken"])


def tokenized(source: Source, encoder: Encoder, cache: Path) -> Tokens:
    key = fingerprint(content_key(source, cache), encoder.fingerprint)
    return Tokens(cached(cache / "tokens" / key, lambda draft: _build(source, encoder, draft)))


def _build(source: Source, encoder: Encoder, draft: Path) -> dict[str, Any]:
    omitted, total = Omissions(source.config.skip_broken), sum(shard.size for shard in source.shards)
    dtype, tokens, documents = "<u2" if encoder.vocabulary <= 2**16 else "<u4", 0, 0
    if not interactive() and total > 2**24:
        log.info("Tokenizing %s (%sB).", source.label, count(total).replace("B", "G"))
    bar = progress_bar(total=total, desc=f"tokenizing {source.name}", unit="B", unit_scale=True, leave=False, delay=0.5)

    digests = hashlib.sha256(), hashlib.sha256()

    def parts() -> Iterator[Part]:
        done = 0
        for shard in source.shards:
            with reading(shard, source.config):
                for index, part in enumerate(encoder.parts(shard, source.config, omitted)):
                    if index % 64 == 0:
                        bar.update(done + shard.position() - bar.n)
                    yield part
            done += shard.size

    with bar, (draft / "tokens.bin").open("wb") as ids, (draft / "starts.bin").open("wb") as starts:
        for chunk in overlapped(encoder.encode, batched(parts())):
            arrays = chunk.tokens.astype(dtype), (chunk.starts + tokens).astype("<i8")
            for file, digest, values in zip((ids, starts), digests, arrays, strict=True):
                file.write(values.data)
                digest.update(values.data)
            tokens, documents = tokens + len(chunk.tokens), documents + len(chunk.starts)
    if tokens == documents:
        found = f", only {omitted.describe()}" if omitted.describe() else ""
        raise UsageError(f"{source.flag}: {source.label} is empty: it holds no text{found}. Check the file.")
    lost = {"losses": dict(omitted.counts), "first_broken": omitted.first_broken}
    # A resume compares the tokens themselves, which outlast a new format of file or a new version of the tokenizer.
    same = fingerprint([digest.hexdigest() for digest in digests])[:12]
    return {"dtype": dtype, "tokens": tokens, "documents": documents, "digest": same, **lost}


def overlapped(function: Callable[[T], U], items: Iterable[T]) -> Iterator[U]:
    """`map`, two items at a time: the tokenizer's own threads work on one while Python reads or converts another."""
    with ThreadPoolExecutor(2, "tokenize") as pool:
        waiting: deque[Future[U]] = deque()
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > 2:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
