"""A shard is one file, or one part of a data set: the unit of reading and of a stream's position."""

import codecs
import hashlib
import io
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from email.utils import mktime_tz, parsedate_tz
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, TypedDict

import numpy as np
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from toolkit import liveness
from toolkit.access import PRIVATE, Access
from toolkit.data.config import ReadConfig
from toolkit.data.readers import columns, listing, signatures, token_files
from toolkit.data.readers.json_files import read_json, read_json_lines
from toolkit.data.readers.plain_text import read_text
from toolkit.data.readers.records import BOM, Omissions, Record, Schema
from toolkit.data.readers.tables import read_table
from toolkit.data.readers.unpacking import COMPRESSION, HEAD, unpacked
from toolkit.digests import WORTH_REMEMBERING, Stamp, file_digest, remembered, sampled_blocks
from toolkit.errors import UsageError
from toolkit.files import fingerprint
from toolkit.urls import without_secrets

_READERS: dict[str, Callable[..., Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl", ".jsonlines"), read_json_lines),
    ".json": read_json,
    ".csv": read_table,
    ".tsv": partial(read_table, usual="\t"),
}
TEXT = {suffix for suffix, reader in _READERS.items() if reader is read_text}
INDEXES = {".bin": ".idx", ".npy": ".csv.gz"}
"""By the suffix of a file of token ids, that of the index which Megatron or Dolma writes beside it."""
TOKENS = set(INDEXES)
FORMATS = {*_READERS, *TOKENS, ".parquet"}
HASHED = 2**30  # Bytes of a stream that a resume compares whole. Each shard has an equal claim to them.
_SAMPLES, _SAMPLE = 4, 4096  # Blocks of a stream's shard that a resume compares, and the bytes in each.
_SETTLED = 600  # Seconds for which a file on a server must have been unchanged, whatever that server's clock says.


def _without_query(path: str) -> tuple[str, str]:
    """A path, and what follows it in a URL."""
    base = path.partition("?")[0].partition("#")[0] if "://" in path else path
    return base, path[len(base) :]


def suffixes(path: str) -> tuple[str, str | None]:
    """A file's format suffix, and its compression."""
    name = PurePosixPath(_without_query(path)[0].lower())
    compression = COMPRESSION.get(name.suffix)
    return (name.with_suffix("") if compression else name).suffix, compression


def _index_path(path: str) -> str:
    (base, query), suffix = _without_query(path), suffixes(path)[0]
    return base[: base.lower().rindex(suffix)] + INDEXES[suffix] + query


class Mark(TypedDict, total=False):
    """What is cheap to know of a shard's content. A run stores it."""

    size: int
    version: str
    """While it is the same, the shard is untouched."""
    digest: str
    samples: list[str]
    tag: str
    """A server's digest."""
    tagged_at: str
    """Where the tag means something only at one address, that address's digest."""


class Shard(ABC):
    name: str
    size: int
    """Bytes, or a guess at them."""
    format: str | None = None
    """A file's suffix."""
    compression: str | None = None
    access = PRIVATE
    """Who else may read it. For anything but a local file, that cannot be known."""
    is_remote = False
    """Whether a server has it, so that every host reads the same."""

    @abstractmethod
    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]: ...

    @abstractmethod
    def digest(self, cache: Path) -> str:
        """Changes with the content, and not with the place."""

    @abstractmethod
    def glance(self) -> object:
        """A cheap stand-in for the digest, for streams."""

    def mark(self, known: Mark, is_small: bool, cache: Path) -> Mark:
        """`known` is the last one, which stands if the shard is untouched. A small shard may be read whole."""
        return {}

    def local_files(self) -> list[Path]:
        """Those that hold it, of which each host may have its own copy."""
        return []

    def sample(self, blocks: int) -> object:
        """What tells such copies apart cheaply: the size, and a digest of so many blocks."""
        return self.size

    def class_names(self, column: str) -> list[str]:
        """The classes of a column in order, where the shard holds their names. Its records then give those names."""
        return []

    def position(self) -> int:
        """How much of `size` has been read."""
        return 0


class FileShard(Shard):
    format: str

    def __init__(self, fs: AbstractFileSystem, path: str, name: str, size: int | None) -> None:
        self.fs, self.path, self.name, self.size = fs, path, without_secrets(name), size or 0
        self.format, self.compression = suffixes(path)
        self._raw: BinaryIO | None = None
        self._is_packed = False
        self.is_local, self.is_remote = isinstance(fs, LocalFileSystem), listing.is_remote(fs)
        self.place = str(Path(path).resolve()) if self.is_local else without_secrets(fs.unstrip_protocol(path))
        self.access = Access.of(Path(path)) if self.is_local else PRIVATE

    @cached_property
    def index(self) -> token_files.Index | None:
        """The file beside token ids that says where their documents are."""
        if self.format not in TOKENS or not listing.ask(self.fs, self.fs.isfile, path := _index_path(self.path)):
            return None
        if self.format == ".npy" and (self.compression or listing.ask(self.fs, self._is_numpy, self.path)):
            return None
        return token_files.Index(self.fs, path, without_secrets(PurePosixPath(_without_query(path)[0]).name))

    def _is_numpy(self, path: str) -> bool:
        with self.fs.open(path, "rb") as file:
            return file.read(len(token_files.NUMPY)) == token_files.NUMPY

    def _start(self) -> bytes:
        with self.fs.open(self.path, "rb") as file:
            return file.read(1024)

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        if self.format == ".parquet":
            with self._parquet() as parquet:
                yield from parquet.records(schema, omitted)
            return
        with self._opened() as binary:
            if self.format not in TOKENS:
                yield from self._text(binary, schema, config, omitted)
            elif schema.plain_text:
                yield Record({schema.plain_text: self._ids(binary, config)}, self.name)
            else:
                raise UsageError(
                    f"{self.name} holds bare token ids, and this recipe needs named fields. Use JSON or a table."
                )

    @contextmanager
    def _opened(self) -> Iterator[io.BufferedReader]:
        """The unpacked bytes, once their start agrees with the file's name."""
        reopen, compression = partial(self.fs.open, self.path, "rb"), self.compression
        if compression:  # A pointer or an error page is not packed; and pandas packs a .parquet.gz only inside.
            start = self._start()
            signatures.refuse_stand_in(start, self.name, may_be_page=False)
            compression = None if self.format == ".parquet" and start.startswith(b"PAR1") else compression
        self._is_packed = bool(compression)
        with reopen() as raw:
            self._raw = raw
            binary = unpacked(raw, compression, self.name, reopen)
            signatures.refuse_stand_in(binary.peek(), self.name, may_be_page=self.format not in {*FORMATS, ""})
            signatures.refuse_other_format(binary.peek(), self.name, self.format)
            yield binary

    @contextmanager
    def _parquet(self) -> Iterator[columns.Parquet]:
        with self._opened() as binary:
            if not binary.peek().startswith(b"PAR"):
                raise UsageError(f"{self.name} is not a Parquet file. Give it the suffix of what it holds.")
            if self._raw and not self._is_packed and self.size:
                yield columns.Parquet(self._raw, self.name, self.size)
                return
            with tempfile.TemporaryFile() as copy:  # Parquet is read from its end.
                shutil.copyfileobj(binary, copy)
                yield columns.Parquet(copy, self.name, self.size or copy.tell())

    def _ids(self, binary: io.BufferedReader, config: ReadConfig) -> token_files.TokenFile:
        if self.format == ".npy":
            return token_files.read_npy(binary, self.name, self.size, config.token_dtype, self.index)
        return token_files.read_bin(binary, self.name, config.token_dtype or "uint16", self.index)

    def stated_dtype(self, config: ReadConfig) -> np.dtype | None:
        """Of a file of token ids, the type that its header or its index gives."""
        with self._opened() as binary:
            return self._ids(binary, config).stated

    def _text(
        self, binary: io.BufferedReader, schema: Schema, config: ReadConfig, omitted: Omissions
    ) -> Iterator[Record]:
        encoding = "utf-8-sig" if codecs.lookup(config.encoding).name == "utf-8" else config.encoding
        try:
            text = io.TextIOWrapper(binary, encoding)
        except LookupError:
            raise UsageError(f"--data.encoding {config.encoding} is no encoding of text. Name another.") from None
        head, is_whole = binary.peek().decode(encoding, "replace"), len(binary.peek()) < HEAD
        if head.count("\0") > len(head) / 8:
            raise UnicodeError("it is full of null characters")
        reader = _READERS.get(self.format, read_text)
        if reader is not read_text and head.lstrip(BOM).lstrip().startswith("```"):
            raise UsageError(f"{self.name} is wrapped in a Markdown fence. Delete the lines of ``` at its two ends.")
        is_prose = reader is read_text and self.format not in signatures.CODE
        if is_prose and (problem := signatures.records_as_text(head.lstrip(BOM), is_whole, schema)):
            omitted.broken(self.name, problem)
        else:
            yield from reader(text, self.name, schema, config, omitted)

    def class_names(self, column: str) -> list[str]:
        if self.format != ".parquet":
            return []
        with self._parquet() as parquet:
            return columns.names_of(parquet.classes, column)

    def _paths(self) -> list[str]:
        return [self.path, self.index.path] if self.index else [self.path]

    def local_files(self) -> list[Path]:
        return [Path(path) for path in self._paths()] if self.is_local else []

    def sample(self, blocks: int) -> object:
        return self.size, [sampled_blocks(path, blocks) for path in self.local_files() if blocks]

    def digest(self, cache: Path) -> str:
        return fingerprint(self.format, *(self._digest(path, cache) for path in self._paths()))

    def _digest(self, path: str, cache: Path) -> object:
        if self.is_local:
            return file_digest(Path(path), cache / "digests")
        info = self.fs.info(path)
        if tag := info.get("ETag") or info.get("md5Hash") or info.get("blob_id"):
            return tag, info.get("size")
        if not (self.is_remote and _is_dated(info)):
            return self._read_digest(path)
        with self.fs.open(path, "rb") as file:
            start = hashlib.sha256(file.read(2**16)).hexdigest()
        note = fingerprint(self.fs.unstrip_protocol(path), info["size"], info["Last-Modified"], start)
        return remembered(cache / "digests" / note, lambda: self._read_digest(path))

    def _read_digest(self, path: str) -> str:
        with self.fs.open(path, "rb") as file:
            content = hashlib.sha256()
            for block in iter(lambda: file.read(2**22), b""):
                content.update(block)
                liveness.progress()
        return content.hexdigest()

    def glance(self) -> object:
        return self.format, hashlib.sha256(self.fs.cat_file(self.path, 0, min(self.size, 2**16))).hexdigest()

    def mark(self, known: Mark, is_small: bool, cache: Path) -> Mark:
        mark: Mark = {"size": self.size} if self.size else {}
        if self.is_local:
            mark["version"] = fingerprint([Stamp.of(path) for path in self.local_files()])[:12]
        else:
            info = self.fs.info(self.path)
            if tag := info.get("blob_id") or info.get("md5Hash"):
                return mark | {"tag": fingerprint(tag)[:12]}
            if tag := info.get("ETag"):
                return mark | {"tag": fingerprint(tag)[:12], "tagged_at": fingerprint(self.place)[:12]}
            if "Last-Modified" in info:
                mark["version"] = fingerprint(self.place, info["Last-Modified"])[:12]
        if self.is_local and is_small:
            mark["digest"] = self.digest(cache)[:12]
        elif self.is_local and known.get("version") == mark["version"]:
            return known
        return mark | {"samples": self._samples()}

    def _samples(self) -> list[str]:
        """Digests of a few blocks at even steps. A server that gives no ranges gives only the first."""
        found, last = [], max(0, self.size - _SAMPLE)
        with self.fs.open(self.path, "rb", cache_type="none") as file, suppress(ValueError):
            for start in sorted({last * number // (_SAMPLES - 1) for number in range(_SAMPLES)}):
                file.seek(start)
                found.append(hashlib.sha256(file.read(_SAMPLE)).hexdigest()[:8])
        return found

    def position(self) -> int:
        if self._raw is None:
            return 0
        return self.size if self._raw.closed else self._raw.tell()


def _is_dated(info: dict[str, Any]) -> bool:
    """Whether a server says when a large file last changed. A page that is made on request always has just now."""
    modified = parsedate_tz(info.get("Last-Modified", ""))
    is_large = (info.get("size") or 0) > WORTH_REMEMBERING
    return modified is not None and is_large and time.time() - mktime_tz(modified) > _SETTLED


class MemoryShard(Shard):
    access = Access()

    def __init__(self, texts: list[str], name: str) -> None:
        self.texts, self.name, self.size = texts, name, sum(map(len, texts))

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        return (Record({schema.plain_text or "text": text}, self.name) for text in self.texts)

    def digest(self, cache: Path) -> str:
        return self.glance()

    def glance(self) -> str:
        return fingerprint(self.texts)
