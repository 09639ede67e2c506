"""Files of token ids: NumPy arrays, bare ids, and the shards of llm.c, Megatron and Dolma."""

import csv
import io
import math
import struct
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from fsspec import AbstractFileSystem

from toolkit.data.ids import LEFT_OUT
from toolkit.data.readers.records import RECORD_LIMIT, too_large
from toolkit.errors import UsageError

BLOCK = 2**18  # Ids that are read at a time.
NUMPY = b"\x93NUMPY"
_LLM_C = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # By the first two of the header's 256 numbers.
_LLM_C_HEADER = 1024
_MEGATRON = struct.Struct("<9sQBQQ")  # Its mark, its version, the ids' type, and how many sequences and borders follow.
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}


class Flat(NamedTuple):
    """Ids end to end, whose documents only the special tokens tell apart."""

    blocks: Iterator[np.ndarray]
    header: np.ndarray | None = None
    """That of llm.c, which puts a token before each document and none after it."""
    stated: np.dtype | None = None
    """The type of the ids, where the file says it."""


class Indexed(NamedTuple):
    """Documents whose lengths an index gave, each as its blocks."""

    documents: Iterator[Iterator[np.ndarray]]
    stated: np.dtype | None = None


class Matrix(NamedTuple):
    """One document to a row, in blocks of rows."""

    blocks: Iterator[np.ndarray]
    stated: np.dtype


TokenFile = Flat | Indexed | Matrix


class Index(NamedTuple):
    """The file beside the ids that says where their documents are."""

    fs: AbstractFileSystem
    path: str
    name: str


def read_npy(file: io.BufferedReader, name: str, size: int, given: str | None, index: Index | None) -> TokenFile:
    if not file.peek().startswith(NUMPY):  # Dolma writes bare ids under this name.
        if index:
            return _dolma(file, name, size, index)
        if not given:
            raise UsageError(
                f"{name} has no NumPy header. If it holds bare ids, as Dolma writes them, give their type with "
                "--data.token_dtype; or else save it with numpy.save."
            )
        return Flat(_bare(file, name, np.dtype(given)))
    try:
        is_first = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = header(file)
    except (ValueError, SyntaxError, TypeError, TokenError) as error:
        raise UsageError(f"{name} is not a NumPy array ({error}). Save it with numpy.save.") from None
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or min(shape) < 0:
        raise UsageError(f"{name} holds {dtype} in shape {shape}. Save integer ids, flat or row by row.")
    if by_column:
        raise UsageError(f"{name} is stored column by column. Save numpy.ascontiguousarray of it.")
    if len(shape) == 1 or not shape[1]:
        return Flat(_all(file, name, dtype, math.prod(shape)), stated=dtype)
    if shape[1] > RECORD_LIMIT:
        raise too_large(f"{name}, row 1")
    blocks = _all(file, name, dtype, math.prod(shape), max(1, BLOCK // shape[1]) * shape[1])
    return Matrix((block.reshape(-1, shape[1]) for block in blocks), dtype)


def read_bin(file: io.BufferedReader, name: str, dtype: str, index: Index | None) -> TokenFile:
    if index:
        return _megatron(file, name, index)
    head = file.peek()[:_LLM_C_HEADER]
    numbers = np.frombuffer(head, "<i4").tolist() if len(head) == _LLM_C_HEADER else [0]
    if numbers[0] // 10_000 != 2024 or any(numbers[32:]):  # Each of llm.c's kinds of file begins with a date.
        return Flat(_bare(file, name, np.dtype(dtype)))
    if not (own := _LLM_C.get((numbers[0], numbers[1]))):
        raise UsageError(
            f"{name} has the header of an llm.c file ({numbers[0]}, version {numbers[1]}), but not of training tokens: "
            "it may hold weights, a tokenizer or a benchmark. Name only the token shards."
        )
    header = np.frombuffer(file.read(_LLM_C_HEADER), own).astype(np.int32) % LEFT_OUT
    return Flat(_all(file, name, np.dtype(own), numbers[2]), header, np.dtype(own))


def _bare(file: io.BufferedReader, name: str, dtype: np.dtype) -> Iterator[np.ndarray]:
    for number, data in enumerate(iter(lambda: file.read(BLOCK * dtype.itemsize), b"")):
        if len(data) % dtype.itemsize:
            raise UsageError(f"{name} does not end on a whole {dtype}. Check --data.token_dtype.")
        ids = np.frombuffer(data, dtype)
        if not number and len(ids) > 16 and (ids[1::2] <= 3).all() and (ids[::2] > 3).any():
            raise UsageError(f"Every other id in {name} is near 0, read as {dtype}. Set --data.token_dtype.")
        yield ids


def _next(file: io.BufferedReader, name: str, dtype: np.dtype, count: int, block: int = BLOCK) -> Iterator[np.ndarray]:
    for done in range(0, count, block):
        size = min(block, count - done) * dtype.itemsize
        if len(data := file.read(size)) < size:
            raise UsageError(f"{name} is cut short: it has fewer ids than it should. Write or fetch it again.")
        yield np.frombuffer(data, dtype)


def _all(file: io.BufferedReader, name: str, dtype: np.dtype, count: int, block: int = BLOCK) -> Iterator[np.ndarray]:
    yield from _next(file, name, dtype, count, block)
    _refuse_more(file, name)


def _refuse_more(file: io.BufferedReader, name: str) -> None:
    if file.read(1):
        raise UsageError(
            f"{name} goes on after the ids that its header or index counts, as when files are joined. "
            "Give each as it was written."
        )


def _documents(
    file: io.BufferedReader, name: str, dtype: np.dtype, lengths: Iterable[int]
) -> Iterator[Iterator[np.ndarray]]:
    for length in lengths:
        blocks = _next(file, name, dtype, length)
        yield blocks
        for _ in blocks:  # Whatever of it was not wanted.
            pass
    _refuse_more(file, name)


def _megatron(file: io.BufferedReader, name: str, index: Index) -> Indexed:
    """After its header, the index has each sequence's length, each one's place, and each document's first sequence."""
    unfit = UsageError(
        f"{index.name} is not a whole index of {name} in Megatron's memory-mapped layout. Write both again, "
        "or move it away to read the ids without it."
    )
    head = index.fs.cat_file(index.path, 0, _MEGATRON.size)
    mark, version, code, sequences, borders = _MEGATRON.unpack(head.ljust(_MEGATRON.size, b"\xff"))
    end = _MEGATRON.size + 12 * sequences + 8 * borders
    is_whole = index.fs.size(index.path) in (end, end + sequences)  # It may end with a mode for each sequence.
    if (mark, version) != (b"MMIDIDX\0\0", 1) or code not in _MEGATRON_TYPES or not is_whole:
        raise unfit
    dtype = np.dtype(_MEGATRON_TYPES[code])

    def numbers(start: int, count: int, width: int) -> Iterator[int]:
        for done in range(0, count, BLOCK):
            data = index.fs.cat_file(index.path, start + done * width, start + min(done + BLOCK, count) * width)
            yield from np.frombuffer(data, f"<i{width}").tolist()

    def sequence_lengths() -> Iterator[int]:
        expected, places = 0, numbers(_MEGATRON.size + 4 * sequences, sequences, 8)
        for length, place in zip(numbers(_MEGATRON.size, sequences, 4), places, strict=True):
            if length < 0 or place != expected:
                raise unfit
            expected += length * dtype.itemsize
            yield length

    def document_lengths() -> Iterator[int]:
        lengths = sequence_lengths()
        for first, stop in pairwise(chain([0], numbers(_MEGATRON.size + 12 * sequences, borders, 8))):
            if not first <= stop <= sequences:
                raise unfit
            if stop > first:
                yield sum(islice(lengths, stop - first))
        yield from lengths  # A writer that ends no documents means each sequence as one.

    return Indexed(_documents(file, name, dtype, document_lengths()), dtype)


def _dolma(file: io.BufferedReader, name: str, size: int, index: Index) -> Indexed:
    """Each row of its index starts with where a document begins and ends. With the file's size, that gives the type."""
    unfit = UsageError(
        f"{index.name} is not a whole index of {name} in Dolma's layout. Fetch both again, or move it away and give "
        "--data.token_dtype."
    )
    ends = array("q", [0])
    with index.fs.open(index.path, "rb") as packed:
        try:
            for row in filter(None, csv.reader(io.TextIOWrapper(pa.input_stream(packed, "gzip"), "latin-1"))):
                if not ends[-1] == int(row[0]) <= int(row[1]):
                    raise ValueError
                ends.append(int(row[1]))
        except (ValueError, IndexError, OverflowError, csv.Error):
            raise unfit from None
    if not ends[-1] and not any(file.peek()):  # Dolma leaves a shard that got no document full of zeros.
        return Indexed(iter(()))
    if not ends[-1] or size / ends[-1] not in (1, 2, 4, 8):
        raise unfit
    lengths = (end - start for start, end in pairwise(ends))
    dtype = np.dtype(f"<u{size // ends[-1]}")
    return Indexed(_documents(file, name, dtype, lengths), dtype)
