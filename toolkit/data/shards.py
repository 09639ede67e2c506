"""A shard is one file, or one part of a data set: the unit of reading and of a stream's position."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from toolkit.data.config import ReadConfig
from toolkit.data.formats import read_json, read_json_lines, read_text
from toolkit.data.records import RECORD_LIMIT, Omissions, Record, Schema, too_large
from toolkit.data.tables import read_table
from toolkit.errors import UsageError
from toolkit.files import fingerprint, sha256, write_atomically

_READERS: dict[str, Callable[..., Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), read_text),
    **dict.fromkeys((".jsonl", ".ndjson"), read_json_lines),
    ".json": read_json,
    ".csv": read_table,
    ".tsv": partial(read_table, usual="\t"),
}
TEXT = {suffix for suffix, reader in _READERS.items() if reader is read_text}
TOKENS = {".npy", ".bin"}
FORMATS = {*_READERS, *TOKENS, ".parquet"}
_COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
_IDS_PER_BLOCK = 2**18


def suffixes(path: str) -> tuple[str, str | None]:
    """A file's format suffix, and its compression."""
    name = PurePosixPath(path.lower())
    compression = _COMPRESSION.get(name.suffix)
    return (name.with_suffix("") if compression else name).suffix, compression


class Shard:
    name: str
    size: int
    """Bytes, or a guess at them."""

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        raise NotImplementedError

    def digest(self, cache: Path) -> str:
        """Changes with the content, and not with the place."""
        raise NotImplementedError

    def glance(self) -> Any:
        """A cheap stand-in for the digest, for streams."""
        raise NotImplementedError

    def position(self) -> int:
        """How much of `size` has been read."""
        return 0


class FileShard(Shard):
    def __init__(self, fs: Any, path: str, name: str, size: int) -> None:
        self.fs, self.path, self.name, self.size = fs, path, name, size
        self.format, self.compression = suffixes(path)
        self._raw: Any = None

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        with self.fs.open(self.path, "rb") as self._raw:
            binary = pa.input_stream(self._raw, self.compression) if self.compression else self._raw
            if self.format == ".parquet":
                yield from self._parquet(pa.BufferReader(binary.read()) if self.compression else binary, schema)
            elif self.format in TOKENS:
                yield from self._ids(binary, config)
            else:
                encoding = "utf-8-sig" if config.encoding.lower() in ("utf-8", "utf8") else config.encoding
                text = io.TextIOWrapper(binary, encoding)
                yield from _READERS.get(self.format, read_text)(text, self.name, schema, config, omitted)

    def _parquet(self, binary: Any, schema: Schema) -> Iterator[Record]:
        try:
            table = pq.ParquetFile(binary, buffer_size=2**20, pre_buffer=False)
        except pa.ArrowInvalid as error:
            raise UsageError(f"{self.name} is not a whole Parquet file ({error}). Write or fetch it again.") from None
        match = _matched(schema, table.schema_arrow.names, self.name)
        batches = table.iter_batches(batch_size=256, columns=list(set(match.values())))
        yield from _columns((batch.to_pydict() for batch in batches), match, self.name)

    def _ids(self, binary: Any, config: ReadConfig) -> Iterator[Record]:
        """A flat array comes as an iterator of blocks, and a matrix as one document per row."""
        shape: tuple[int, ...] = ()
        dtype = np.dtype(config.token_dtype or "uint16")
        if self.format == ".npy":
            try:
                old = np.lib.format.read_magic(binary) == (1, 0)
                header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
                shape, by_column, dtype = header(binary)
            except ValueError as error:
                raise UsageError(f"{self.name} is not a NumPy array ({error}). Save it with numpy.save.") from None
            if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_column:
                raise UsageError(f"{self.name} holds {dtype} in shape {shape}. Save integer ids, flat or row by row.")

        def blocks(size: int) -> Iterator[np.ndarray]:
            total = 0
            for data in iter(lambda: binary.read(size * dtype.itemsize), b""):
                if len(data) % dtype.itemsize:
                    raise UsageError(f"{self.name} does not end on a whole {dtype}. Check --data.token_dtype.")
                ids = np.frombuffer(data, dtype)
                if not shape and not total and len(ids) > 16 and (ids[1::2] <= 3).all() and (ids[::2] > 3).any():
                    raise UsageError(
                        f"Every other id in {self.name} is near 0, read as {dtype}. Set --data.token_dtype."
                    )
                total += len(ids)
                yield ids
            if shape and total != np.prod(shape):
                raise UsageError(
                    f"{self.name} is cut short: it has {total:,} ids of {np.prod(shape):,}. Save it again."
                )

        if len(shape) == 2:
            yield from (
                Record({"input_ids": ids}, f"{self.name}, row {n}") for n, ids in enumerate(blocks(shape[1]), 1)
            )
        else:
            yield Record({"input_ids": blocks(_IDS_PER_BLOCK)}, self.name)

    def digest(self, cache: Path) -> str:
        if not isinstance(self.fs, LocalFileSystem):
            info = self.fs.info(self.path)
            if tag := info.get("ETag") or info.get("md5Hash") or info.get("blob_id"):
                return fingerprint(self.format, tag, self.size)
            with self.fs.open(self.path, "rb") as file:
                content = hashlib.sha256()
                for block in iter(lambda: file.read(2**22), b""):
                    content.update(block)
            return fingerprint(self.format, content.hexdigest())
        # Reading a large corpus at every start would take hours, so a digest stands while its file is untouched.
        path = Path(self.path)
        stat = path.stat()
        note = cache / "digests" / fingerprint(self.path, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        if note.exists():
            return json.loads(note.read_bytes())
        digest = fingerprint(self.format, sha256(path))
        if stat.st_size > 2**24 and time.time() - stat.st_ctime > 2:  # An edit within the clock's tick would not show.
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(note, json.dumps(digest))
        return digest

    def glance(self) -> Any:
        return self.format, hashlib.sha256(self.fs.cat_file(self.path, 0, min(self.size, 2**16))).hexdigest()

    def position(self) -> int:
        return self.size if self._raw is None or self._raw.closed else self._raw.tell()


class DatasetShard(Shard):
    """One of `parts` of a `datasets` Dataset or IterableDataset."""

    def __init__(self, dataset: Any, name: str, part: int = 0, parts: int = 1) -> None:
        self.dataset, self.part, self.parts = dataset, part, parts
        self.name = name if parts == 1 else f"{name}, part {part + 1}"
        self.size = dataset.data.nbytes // parts if hasattr(dataset, "data") else 0

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        dataset = self.dataset.shard(self.parts, self.part, contiguous=True) if self.parts > 1 else self.dataset
        dataset = dataset.with_format(None)
        names: Any = dataset.column_names or next(iter(dataset), {})
        match = _matched(schema, names, self.name)
        features = dataset.features or {}
        classes = {wanted: features[own].names for wanted, own in match.items() if hasattr(features.get(own), "names")}
        for record in _columns(dataset.select_columns(list(set(match.values()))).iter(256), match, self.name):
            for wanted, known in classes.items():  # By name, since a model may number the classes otherwise.
                number = record.values[wanted]
                record.values[wanted] = None if number is None or number < 0 else known[number]
            yield record

    def digest(self, cache: Path) -> str:
        if not hasattr(self.dataset, "data"):
            raise UsageError(f"{self.name} is an IterableDataset, which cannot be prepared. Add --data.streaming.")
        # The library's own fingerprint changes with the folder, and with how the same rows were made.
        content = hashlib.sha256()
        for table in self.dataset.with_format("arrow").iter(1024):
            for batch in table.take(np.arange(len(table))).combine_chunks().to_batches():
                content.update(batch.serialize())
        return fingerprint(repr(self.dataset.features), content.hexdigest())

    def glance(self) -> Any:
        return self.parts, repr(next(iter(self.dataset.with_format(None)), None))


class MemoryShard(Shard):
    def __init__(self, texts: list[str], name: str) -> None:
        self.texts, self.name, self.size = texts, name, sum(map(len, texts))

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        return (Record({schema.plain_text or "text": text}, self.name) for text in self.texts)

    def digest(self, cache: Path) -> str:
        return self.glance()

    def glance(self) -> Any:
        return fingerprint(self.texts)


def _matched(schema: Schema, names: Any, where: str) -> dict[str, Any]:
    if (match := schema.match(names)) is None:
        raise UsageError(f"{where}: {schema.lacking(names)}")
    return match


def _columns(batches: Iterator[dict[str, list[Any]]], match: dict[str, Any], name: str) -> Iterator[Record]:
    rows = (row for batch in batches for row in zip(*(batch[own] for own in match.values()), strict=True))
    for number, row in enumerate(rows, 1):
        if any(isinstance(value, str) and len(value) > RECORD_LIMIT for value in row):
            raise too_large(f"{name}, row {number}")
        yield Record(dict(zip(match, map(_without_nulls, row), strict=True)), f"{name}, row {number}")


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return (
        list(map(_without_nulls, value)) if isinstance(value, list) and value and isinstance(value[0], dict) else value
    )
