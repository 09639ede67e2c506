"""A file's bytes, unpacked as they are read, and within a limit."""

import io
import lzma
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from toolkit.errors import UsageError

COMPRESSION = {
    ".gz": "gzip",
    ".gzip": "gzip",
    ".zst": "zstd",
    ".zstd": "zstd",
    ".bz2": "bz2",
    ".xz": "xz",
    ".lz4": "lz4",
}
HEAD = 2**16
RATIO = 500  # Text packs to a third or a tenth, and records with one long prompt in common to a hundredth.
ANY_RATIO = 2**30
"""Bytes that a file may unpack to, however small it is."""


def too_dense(name: str, ratio: int, remedy: str) -> UsageError:
    return UsageError(
        f"{name} unpacks to more than {ANY_RATIO / 2**30:g} GiB, and to more than {ratio:,} times its size. "
        f"{remedy} if it is meant to."
    )


def unpacked(file: Any, compression: str | None, name: str, reopen: Callable[[], Any]) -> io.BufferedReader:
    """Its `peek` gives the first HEAD bytes. `reopen` gives the file anew, to look ahead in."""

    def measure() -> None:
        with reopen() as again:
            ahead, block = _Bytes(again, compression), bytearray(2**22)
            while ahead.readinto(block):
                if ahead.is_dense and ahead.total > ANY_RATIO:
                    raise too_dense(name, RATIO, "Unpack it yourself")

    return io.BufferedReader(_Bytes(file, compression, measure if compression else None), HEAD)


class _Sparing(io.RawIOBase):
    """Lets a codec read only a little ahead, so that the file's position tells how much has been unpacked."""

    def __init__(self, file: Any) -> None:
        self.file = file

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        return self.file.read(min(size, 512 + self.file.tell() // 8))


class _Bytes(io.RawIOBase):
    """At the first sign of passing the limit it calls `measure`, since unpacking is far quicker than tokenizing."""

    def __init__(self, file: Any, compression: str | None, measure: Callable[[], None] | None = None) -> None:
        self.file, self.stream, self.measure, self.total = file, file, measure, 0
        if compression:
            packed: Any = _Sparing(file)
            self.stream = lzma.open(packed) if compression == "xz" else pa.input_stream(packed, compression)  # noqa: SIM115

    @property
    def is_dense(self) -> bool:
        return self.total > RATIO * self.file.tell()

    def readable(self) -> bool:
        return True

    def _read(self, size: int) -> bytes:
        try:
            return self.stream.read(size)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # Each codec, and each remote store's client, has errors of its own.
            raise OSError(str(error) or repr(error)) from None

    def readinto(self, buffer: Any) -> int:
        filled = 0
        while filled < len(buffer) and (data := self._read(len(buffer) - filled)):
            buffer[filled : filled + len(data)] = data
            filled += len(data)
        self.total += filled
        if self.measure and self.is_dense:
            self.measure()
            self.measure = None
        return filled
