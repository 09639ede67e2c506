"""A shard is one file, or one part of a data set: the unit of reading and of a stream's position."""

import hashlib
import io
import lzma
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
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
from toolkit.files import PRIVATE, Access, file_digest, fingerprint
from toolkit.urls import without_secrets

_READERS: dict[str, Callable[..., Iterator[Record]]] = {
    **dict.fromkeys((".txt", ".text", ".md", ".markdown", ".rst"), read_text),
    **dict.fromkeys((".jsonl", ".ndjson", ".jl"), read_json_lines),
    ".json": read_json,
    ".csv": read_table,
    ".tsv": partial(read_table, usual="\t"),
}
TEXT = {suffix for suffix, reader in _READERS.items() if reader is read_text}
TOKENS = {".npy", ".bin"}
FORMATS = {*_READERS, *TOKENS, ".parquet"}
_COMPRESSION = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".xz": "xz", ".lz4": "lz4"}
_IDS_PER_BLOCK = 2**18
_ROW_BY_ROW = [f"{kind}ExamplesIterable" for kind in ("RebatchedArrow", "Mapped", "Filtered", "Formatted")]
_ROW_BY_ROW += ["SelectColumnsIterable"]
_ACROSS_ROWS = ("with_indices", "batched", "drop_last_batch")


def suffixes(path: str) -> tuple[str, str | None]:
    """A file's format suffix, and its compression."""
    name = PurePosixPath((path.partition("?")[0] if "://" in path else path).lower())
    compression = _COMPRESSION.get(name.suffix)
    return (name.with_suffix("") if compression else name).suffix, compression


class Shard:
    name: str
    size: int
    """Bytes, or a guess at them."""
    access = PRIVATE
    """Who else may read it. For anything but a local file, that cannot be known."""

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        raise NotImplementedError

    def digest(self, cache: Path) -> str:
        """Changes with the content, and not with the place."""
        raise NotImplementedError

    def glance(self) -> Any:
        """A cheap stand-in for the digest, for streams."""
        raise NotImplementedError

    def class_names(self, column: str) -> list[str]:
        """The classes of a column in order, where the shard holds their names. Its records then give those names."""
        return []

    def position(self) -> int:
        """How much of `size` has been read."""
        return 0


class FileShard(Shard):
    def __init__(self, fs: Any, path: str, name: str, size: int) -> None:
        self.fs, self.path, self.name, self.size = fs, path, without_secrets(name), size
        self.format, self.compression = suffixes(path)
        self._raw: Any = None
        self.is_local = isinstance(fs, LocalFileSystem)
        self.place = str(Path(path).resolve()) if self.is_local else without_secrets(fs.unstrip_protocol(path))
        self.access = Access.of(Path(path)) if self.is_local else PRIVATE

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        with self.fs.open(self.path, "rb") as self._raw:
            binary = self._raw
            if self.compression:
                binary = lzma.open(binary) if self.compression == "xz" else pa.input_stream(binary, self.compression)  # noqa: SIM115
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
        if not self.is_local:
            info = self.fs.info(self.path)
            if tag := info.get("ETag") or info.get("md5Hash") or info.get("blob_id"):
                return fingerprint(self.format, tag, self.size)
            with self.fs.open(self.path, "rb") as file:
                content = hashlib.sha256()
                for block in iter(lambda: file.read(2**22), b""):
                    content.update(block)
            return fingerprint(self.format, content.hexdigest())
        return fingerprint(self.format, file_digest(Path(self.path), cache / "digests"))

    def glance(self) -> Any:
        return self.format, hashlib.sha256(self.fs.cat_file(self.path, 0, min(self.size, 2**16))).hexdigest()

    def position(self) -> int:
        return 0 if self._raw is None else self.size if self._raw.closed else self._raw.tell()


class DatasetShard(Shard):
    """One of `parts` of a `datasets` Dataset or IterableDataset."""

    def __init__(self, dataset: Any, name: str, part: int = 0, parts: int = 1) -> None:
        self.dataset, self.part, self.parts = dataset, part, parts
        self.name = name if parts == 1 else f"{name}, part {part + 1}"
        self.size = dataset.data.nbytes // parts if hasattr(dataset, "data") else 0

    def records(self, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
        dataset = self.dataset.shard(self.parts, self.part, contiguous=True) if self.parts > 1 else self.dataset
        dataset, names = _as_iterated(dataset)
        if names is None:  # Only its rows can tell, and a transform may need the other columns.
            rows = iter(dataset)
            first: dict[str, Any] = next(rows, {})
            match = _matched(schema, first, self.name)
            batches = ({own: [_plain(row[own])] for own in match.values()} for row in chain([first], rows))
        else:
            match = _matched(schema, names, self.name)
            batches = dataset.select_columns(list(set(match.values()))).iter(256)
        features = dataset.features or {}
        classes = {wanted: features[own].names for wanted, own in match.items() if hasattr(features.get(own), "names")}
        for record in _columns(batches, match, self.name):
            for wanted, known in classes.items():  # By name, since a model may number the classes otherwise.
                if isinstance(number := record.values[wanted], int):
                    record.values[wanted] = None if number < 0 else known[number]
            yield record

    def digest(self, cache: Path) -> str:
        if not hasattr(self.dataset, "data"):
            raise UsageError(f"{self.name} is an IterableDataset, which cannot be prepared. Add --data.streaming.")
        # The library's own fingerprint changes with the folder, and with how the same rows were made.
        content, (dataset, names) = hashlib.sha256(), _as_iterated(self.dataset)
        if names is None:
            for row in dataset:
                content.update(repr(_plain(row)).encode())
        for table in dataset.select_columns(names).with_format("arrow").iter(1024) if names else ():
            for batch in table.take(np.arange(len(table))).combine_chunks().to_batches():
                content.update(batch.serialize())
        return fingerprint(repr(self.dataset.features), content.hexdigest())

    def class_names(self, column: str) -> list[str]:
        return list(getattr((self.dataset.features or {}).get(column), "names", ()))

    def glance(self) -> Any:
        return self.parts, repr(next(iter(_as_iterated(self.dataset)[0]), None))


def _as_iterated(dataset: Any) -> tuple[Any, list[str] | None]:
    """A data set that gives plain values, and the columns that iterating it shows, if those are known."""
    form = getattr(dataset, "format", None) or {}
    if form.get("type") == "custom":
        return dataset, None
    shown = dataset.column_names if form.get("output_all_columns", True) else form["columns"]
    return dataset.with_format(None), shown


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if hasattr(value, "tolist") else value


def has_independent_shards(iterable: Any) -> bool:
    """Whether an IterableDataset's shards, read one by one, give its rows. They do not after `skip` or `take`."""
    step = iterable._ex_iterable
    while type(step).__name__ in _ROW_BY_ROW and not any(getattr(step, name, None) for name in _ACROSS_ROWS):
        step = step.ex_iterable
    return type(step).__name__ in ("ExamplesIterable", "ArrowExamplesIterable") and not iterable._distributed


class MemoryShard(Shard):
    access = Access()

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
