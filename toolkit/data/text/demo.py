"""Text that every Python has, for a first run without data or a network."""

import sysconfig
import zlib
from pathlib import Path
from pydoc_data.topics import topics

from toolkit.data.readers.shards import MemoryShard


def python_text() -> MemoryShard:
    """The language reference and the standard library's top-level modules, mixed in a fixed order."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    texts = {*topics.values(), *(path.read_text(encoding="utf-8") for path in modules if path.stat().st_size < 40_000)}
    return MemoryShard(sorted(texts, key=lambda text: zlib.crc32(text.encode())), "Python's reference and modules")
