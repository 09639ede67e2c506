"""Checksums for caches. Each block has its own, so a reader checks what it takes, and not the whole file."""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

from toolkit.errors import TrainingError
from toolkit.files import fingerprint

BLOCK = 4096  # A page, so checking a row reads nothing that the row would not.
WIDTH = 4  # Bytes of a block's checksum, which is a CRC-32.

Bytes = bytes | memoryview


class DamagedCache(TrainingError):
    """Raised in a loader worker, which cannot mend it. The rank's own process does, by loading the same rows."""


def block_checksums(data: Bytes, seed: int = 0) -> bytes:
    """`data` starts at a block's start, and ends at a block's end or at the file's."""
    view = memoryview(data)
    starts = range(0, len(view), BLOCK)
    return b"".join([zlib.crc32(view[at : at + BLOCK], seed).to_bytes(WIDTH, "little") for at in starts])


def checksums_size(size: int) -> int:
    """Of the checksums for so many bytes."""
    return WIDTH * math.ceil(size / BLOCK)


def blocks_around(begin: int, end: int) -> range:
    """The numbers of the blocks that hold the bytes from `begin` to `end`."""
    return range(begin // BLOCK, math.ceil(end / BLOCK))


def with_checksum(fields: Mapping[str, Any], indent: int | None = None) -> str:
    """JSON that `checked_fields` can vouch for."""
    plain = json.loads(json.dumps(fields))
    return json.dumps({**plain, "checksum": fingerprint(plain)}, indent=indent)


def checked_fields(text: bytes) -> dict[str, Any] | None:
    """None if it is damaged."""
    fields = json_fields(text)
    return fields if fields.pop("checksum", None) == fingerprint(fields) else None


def json_fields(text: bytes | None) -> dict[str, Any]:
    """Nothing for what is no JSON object."""
    try:
        fields = json.loads(text or b"")
    except ValueError:
        return {}
    return fields if isinstance(fields, dict) else {}
