"""The digests of a source. One process computes them, and the others check that they have the same data."""

import json
import math
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from toolkit import liveness
from toolkit.data.readers.shards import FileShard, Shard
from toolkit.data.readers.sources import Source, reading
from toolkit.digests import Stamp, while_untouched
from toolkit.distributed.once import has_peers, once
from toolkit.errors import UsageError, some
from toolkit.files import fingerprint

T = TypeVar("T")

# All sizes are compared, and about 1,024 blocks: up to 16 of a shard, from up to 512 shards.
_BLOCKS, _MOST_OF_A_SHARD, _MOST_SHARDS = 1024, 16, 512


class _Copy(NamedTuple):
    """A source as the process that hashed it has it."""

    host: str
    rank: str
    time_ns: int
    stamps: list[Stamp]
    samples: list[tuple[str, object]]
    """With each shard's name."""
    digests: list[str]


class _Known(NamedTuple):
    stamps: list[Stamp]
    """Of this process's own files."""
    copy: _Copy


_known = WeakKeyDictionary[Source, _Known]()


def shard_digests(source: Source, cache: Path) -> list[str]:
    stamps = [stamp for own in _each(source, lambda shard: list(map(Stamp.of, shard.local_files()))) for stamp in own]
    if source.identity is None:  # It is in this process's memory, where it may change at any time.
        return _hashed(source, stamps, cache)
    if source not in _known or _known[source].stamps != stamps:
        _known[source] = _Known(stamps, _shared(source, stamps, cache))
    return _known[source].copy.digests


def verify_copy(source: Source, cache: Path) -> None:
    """Before anything is cached under digests that came from another copy. Samples may have missed a difference."""
    if source not in _known or _known[source].stamps == _known[source].copy.stamps:
        return
    stamps, theirs = _known[source]
    digests = _hashed(source, stamps, cache)
    pairs = zip(source.shards, digests, theirs.digests, strict=True)
    _refuse_others(source, theirs, [shard.name for shard, own, other in pairs if own != other])
    _known[source] = _Known(stamps, theirs._replace(stamps=stamps))


def _shared(source: Source, stamps: list[Stamp], cache: Path) -> _Copy:
    host = socket.gethostname()

    def own() -> _Copy:
        samples = _samples(source) if has_peers() else []
        return _Copy(host, _rank(), time.time_ns(), stamps, samples, _hashed(source, stamps, cache))

    theirs = once(["digests", source.identity], own)
    if theirs.stamps == stamps:
        return theirs
    has_same_paths = [each.path for each in theirs.stamps] == [each.path for each in stamps]
    if has_same_paths and (theirs.host == host or any(each.changed > theirs.time_ns for each in stamps)):
        return own()  # The files have changed since they were hashed.
    mine, other = dict(_samples(source)), dict(theirs.samples)
    _refuse_others(source, theirs, [name for name in mine | other if mine.get(name) != other.get(name)])
    return theirs


def _refuse_others(source: Source, theirs: _Copy, names: list[str]) -> None:
    if names:
        raise UsageError(
            f"Rank {_rank()} on {socket.gethostname()} differs from rank {theirs.rank} on {theirs.host} in "
            f"{source.flag}: {some(names)}. Give every node the same files."
        )


def _rank() -> str:
    return os.environ.get("RANK", "0")


def _samples(source: Source) -> list[tuple[str, object]]:
    shards = source.shards
    chosen = set(shards[:: math.ceil(len(shards) / _MOST_SHARDS)])
    blocks = min(_MOST_OF_A_SHARD, _BLOCKS // len(chosen))
    return _each(source, lambda shard: (shard.name, shard.sample(blocks if shard in chosen else 0)))


def _hashed(source: Source, stamps: list[Stamp], cache: Path) -> list[str]:
    """A large file's digest is remembered by itself. Those of many small ones are, together."""

    def compute() -> str:
        return json.dumps(_each(source, lambda shard: shard.digest(cache)))

    files = [shard for shard in source.shards if isinstance(shard, FileShard) and shard.is_local]
    if len(files) == 1 or len(files) < len(source.shards):
        return json.loads(compute())
    note = cache / "digests" / fingerprint([shard.path for shard in files], stamps)
    return json.loads(while_untouched(stamps, note, compute))


def _each(source: Source, read: Callable[[Shard], T]) -> list[T]:
    found = []
    for shard in source.shards:
        with reading(shard, source.config):
            found.append(read(shard))
        liveness.progress()
    return found
