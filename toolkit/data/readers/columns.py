"""Records from Arrow's columns, as Parquet files and data sets hold them."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from toolkit.data.readers import records, unpacking
from toolkit.data.readers.json_values import TOO_DEEP, flaw, parse_json
from toolkit.data.readers.records import NESTING_LIMIT, Omissions, Record, Schema, fold, too_large
from toolkit.errors import UsageError

PARQUET_RATIO = 10_000  # Parquet stores a repeated value, such as a system prompt or padding, only once.
BATCH = 16  # Rows. Their size is known only once they are read, and this many fit in memory at any allowed size.

Convert = Callable[[Any], Any]
Classes = Mapping[str, list[str]]
"""By column, the names of its classes."""


def matched(schema: Schema, names: Iterable[Any], where: str, omitted: Omissions) -> dict[str, Any]:
    if (match := schema.match(names)) is None:
        raise UsageError(f"{where}: {schema.lacking(names)}")
    omitted.leave_unread(names, match.values())
    return match


def names_of(classes: Classes, column: str) -> list[str]:
    return classes.get(column) or next((names for own, names in classes.items() if fold(own) == fold(column)), [])


def column_records(
    batches: Iterable[Mapping[str, list[Any]]],
    match: dict[str, Any],
    converter: Callable[[str], Convert],
    classes: Classes,
    name: str,
    omitted: Omissions,
) -> Iterator[Record]:
    """A class comes by its name, since a model may number the classes otherwise."""
    converters = {
        wanted: _class_name(classes[own]) if own in classes else converter(own) for wanted, own in match.items()
    }
    rows = (row for batch in batches for row in zip(*(batch[own] for own in match.values()), strict=True))
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number}"
        if any(isinstance(value, str) and len(value) > records.RECORD_LIMIT for value in row):
            raise too_large(where)
        try:
            values = {
                wanted: None if value is None else convert(value)
                for (wanted, convert), value in zip(converters.items(), row, strict=True)
            }
        except ValueError as problem:
            omitted.broken(where, f"{problem}.")
        else:
            yield Record(values, where)


def _class_name(names: list[str]) -> Convert:
    def convert(number: Any) -> Any:
        if not isinstance(number := plain(number), int):
            return number
        if number >= len(names):
            raise ValueError(f"the class {number}, where only {len(names)} have names")
        return names[number] if number >= 0 else None

    return convert


def plain(value: Any, keep_nulls: bool = True) -> Any:
    """A value that Python code made, with lists in place of arrays and tensors."""

    def convert(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: convert(each) for key, each in item.items() if keep_nulls or each is not None}
        if isinstance(item, list):
            return item if item and isinstance(item[0], int) else list(map(convert, item))
        return item.tolist() if hasattr(item, "tolist") else item

    if problem := flaw(value):
        raise ValueError(problem)
    return convert(value)


def by_type(schema: pa.Schema, name: str) -> Callable[[str], Convert]:
    """Each column's converter."""
    return lambda column: _converter(schema.field(column).type, name)


def _same(value: Any) -> Any:
    return value


def _converter(kind: pa.DataType, name: str, depth: int = 0) -> Convert:
    """From what Arrow gives for a type to what JSON would have held. It is never called on a null."""
    if depth > NESTING_LIMIT:
        raise UsageError(f"{name} has a column of {TOO_DEEP}. Flatten it, or drop it.")
    if isinstance(kind, pa.JsonType):
        return parse_json
    if isinstance(kind, pa.BaseExtensionType):
        return _same if kind.storage_type.num_fields else str
    if pa.types.is_dictionary(kind):
        return _converter(kind.value_type, name, depth)
    if pa.types.is_struct(kind):
        return _struct(kind, {field.name: _converter(field.type, name, depth + 1) for field in kind})
    if pa.types.is_map(kind):
        item = _converter(kind.item_type, name, depth + 1)
        return lambda pairs: {str(key): None if each is None else item(each) for key, each in pairs}
    if hasattr(kind, "value_type"):
        item = _converter(kind.value_type, name, depth + 1)
        return _same if item is _same else lambda items: [None if each is None else item(each) for each in items]
    if pa.types.is_floating(kind):  # In its own precision, so that 0.1 does not become 0.10000000149.
        precision = np.dtype(kind.to_pandas_dtype()).type
        return lambda number: None if math.isnan(number) else float(str(precision(number)))
    return str if pa.types.is_temporal(kind) or pa.types.is_decimal(kind) else _same


def _struct(kind: pa.StructType, converters: dict[str, Convert]) -> Convert:
    """Arrow gives every object in a column the keys of all the others, as nulls, which are dropped.

    A key that is null in every row was written so. It stays in the objects that lack none of the others.
    """
    always_null = sum(pa.types.is_null(field.type) for field in kind)

    def convert(value: dict[str, Any]) -> dict[str, Any]:
        found = {key: converters[key](item) for key, item in value.items() if item is not None}
        return {key: found.get(key) for key in value} if len(found) + always_null == len(value) else found

    return convert


def as_lists(batches: Iterable[pa.RecordBatch | pa.Table], name: str) -> Iterator[dict[str, list[Any]]]:
    """Arrow's batches or tables as Python's values, once their rows are known to be within the limit."""
    done = 0
    for batch in batches:
        if _size(batch) > records.RECORD_LIMIT:
            for index in range(len(batch)):
                if _size(batch.slice(index, 1)) > records.RECORD_LIMIT:
                    raise too_large(f"{name}, row {done + index + 1}")
        try:
            yield batch.to_pydict()
        except (ValueError, OverflowError) as error:
            raise UsageError(f"{name} has a damaged value after row {done} ({error}). Write it again.") from None
        done += len(batch)


def _size(batch: pa.RecordBatch | pa.Table) -> int:
    """In bytes, with a categorical column's values spelt out."""
    return sum(
        (column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column).nbytes
        for column in batch.columns
    )


class Parquet:
    def __init__(self, file: IO[bytes], name: str, size: int) -> None:
        self.name, self.size = name, size
        try:
            self.file = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            self.schema = self.file.schema_arrow
            self.types = {field.name: field.type for field in self.schema}
        except (pa.ArrowException, ValueError) as error:
            raise self._damaged(error) from None

    def _damaged(self, error: Exception) -> UsageError:
        return UsageError(f"{self.name} is not a whole Parquet file ({error}). Write or fetch it again.")

    @property
    def classes(self) -> Classes:
        """`datasets` notes its features in the file. Other tools keep that note when they change a column."""
        try:
            features = json.loads(self.schema.metadata[b"huggingface"])["info"]["features"]
            return {
                column: list(map(str, feature["names"]))
                for column, feature in features.items()
                if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
                if column in self.types and pa.types.is_integer(self.types[column])
            }
        except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
            return {}

    def records(self, schema: Schema, omitted: Omissions) -> Iterator[Record]:
        match = matched(schema, self.schema.names, self.name, omitted)
        batches = as_lists(self._within_limit(list(dict.fromkeys(match.values()))), self.name)
        try:
            yield from column_records(batches, match, by_type(self.schema, self.name), self.classes, self.name, omitted)
        except MemoryError:
            raise too_large(self.name) from None
        except UsageError:
            raise
        except (pa.ArrowException, ValueError) as error:
            raise self._damaged(error) from None

    def _within_limit(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        """At the first sign of passing the limit, the whole file is measured, before any slow work on its rows."""
        meta = self.file.metadata
        stored = sum(meta.row_group(index).total_byte_size for index in range(meta.num_row_groups))
        is_dense = stored > 100 * self.size or stored > 2**20 * meta.num_rows

        def batches() -> Iterator[pa.RecordBatch]:
            return self.file.iter_batches(1 if is_dense else BATCH, columns=columns, use_threads=False)

        def measure() -> None:
            total = 0
            for batch in batches():
                if (total := total + _size(batch)) > max(unpacking.ANY_RATIO, PARQUET_RATIO * self.size):
                    raise unpacking.too_dense(self.name, PARQUET_RATIO, "Save it as JSON Lines")

        total, is_measured = 0, False
        for batch in batches():
            if not is_measured and (total := total + batch.nbytes) > PARQUET_RATIO * self.size:
                if batch.nbytes <= len(batch) * records.RECORD_LIMIT:  # Or else a row is refused at once.
                    measure()
                is_measured = True
            yield batch
