"""A folder of the token cache. Whatever is read from it is checked first, and damage is mended on the spot."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike
from torch.utils.data import get_worker_info

from toolkit import liveness
from toolkit.checksums import (
    BLOCK,
    WIDTH,
    DamagedCache,
    block_checksums,
    blocks_around,
    checked_fields,
    checksums_size,
    with_checksum,
)
from toolkit.console import progress_bar
from toolkit.errors import TrainingError
from toolkit.side_channels import cause_of

META, CHECKSUMS, DAMAGED = "meta.json", "checksums.bin", "damaged"
SMALL = 2**24  # Bytes. A file up to this size is also checked whole when its entry is opened.
_STRETCH = 2**10  # Blocks that are worked on at a time.


def add_checksums(draft: Path, meta: dict[str, Any]) -> dict[str, Any]:
    """Finish a filled draft. Returns its meta, whose `content` tells it from a draft with any other files."""
    sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
    options = {"desc": "checksums", "unit": "B", "unit_scale": True, "leave": False, "delay": 0.5}
    content = 0
    with (draft / CHECKSUMS).open("wb") as checksums, progress_bar(total=sum(sizes.values()), **options) as bar:
        for name in sizes:
            with (draft / name).open("rb") as file:
                while data := file.read(_STRETCH * BLOCK):
                    own = block_checksums(data)
                    checksums.write(own)
                    content = zlib.crc32(own, content)
                    bar.update(len(data))
                    liveness.progress()
    meta = {**meta, "sizes": sizes, "content": content}
    (draft / META).write_text(with_checksum(meta))
    return meta


def open_entry(folder: Path) -> "Entry | None":
    """None if it is absent or found damaged."""
    try:
        if (folder / DAMAGED).exists() or not (meta := checked_fields((folder / META).read_bytes())):
            return None
        entry = Entry(folder, meta)
        ends = {name: size if size <= SMALL else 0 for name, size in meta["sizes"].items()}
        return entry if all(entry.is_whole(name, 0, end) for name, end in ends.items()) else None
    except OSError:
        return None


class _File(NamedTuple):
    data: memoryview
    checksums: memoryview


class Entry:
    """A loader worker receives only its path and its meta, and maps the files itself."""

    def __init__(self, folder: Path, meta: dict[str, Any]) -> None:
        self.folder, self.meta = folder, meta
        self.remake: Callable[[Entry], Entry] | None = None
        """Gives the same content in another folder."""
        self._files: dict[str, _File] = {}

    def __reduce__(self) -> tuple[type["Entry"], tuple[Path, dict[str, Any]]]:
        return Entry, (self.folder, self.meta)

    def array(self, name: str, dtype: DTypeLike, field: str | None = None) -> "StoredArray":
        """The items of `name`.bin, or one `field` of each."""
        return StoredArray(self, f"{name}.bin", np.dtype(dtype), field)

    def read(self, name: str, begin: int = 0, end: int | None = None) -> memoryview:
        """Bytes of a file, as they were written."""
        end = self.meta["sizes"][name] if end is None else end
        try:
            while not self.is_whole(name, begin, end):
                self._mend(name)
        except OSError as error:
            raise TrainingError(f"{self.folder / name} cannot be read: {cause_of(error)}.") from None
        return self._files[name].data[begin:end]

    def unchecked(self, name: str) -> memoryview:
        """All of a file, for a search whose result is then checked."""
        if name not in self._files:
            self.read(name, 0, 0)
        return self._files[name].data

    def is_whole(self, name: str, begin: int, end: int) -> bool:
        """Whether a file has its size, and these bytes as they were written."""
        if not (file := self._files.get(name) or self._map(name)):
            return False
        blocks = blocks_around(begin, end)
        for first in blocks[::_STRETCH]:
            last = min(first + _STRETCH, blocks.stop)
            if block_checksums(file.data[first * BLOCK : last * BLOCK]) != file.checksums[first * WIDTH : last * WIDTH]:
                return False
            liveness.progress()
        return True

    def _map(self, name: str) -> _File | None:
        """None if the file or the checksums are missing, or have another size."""
        sizes: dict[str, int] = self.meta["sizes"]
        try:
            data, checksums = _mapped(self.folder / name), _mapped(self.folder / CHECKSUMS)
        except FileNotFoundError:
            return None
        lengths = [checksums_size(size) for size in sizes.values()]
        if len(data) != sizes[name] or len(checksums) != sum(lengths):
            return None
        first = sum(lengths[: list(sizes).index(name)])
        self._files[name] = _File(data, checksums[first : first + checksums_size(len(data))])
        return self._files[name]

    def _mend(self, name: str) -> None:
        with suppress(OSError):  # For later launches, which would not come across it until they read those bytes.
            (self.folder / DAMAGED).touch()
        if self.remake is None or get_worker_info():
            raise DamagedCache(f"{self.folder / name} is damaged. Run the same command to make it again, and resume.")
        self.folder, self._files = self.remake(self).folder, {}


def _mapped(path: Path) -> memoryview:
    """Unlike `numpy.memmap` it holds no descriptor, of which a process has few."""
    with pa.memory_map(str(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8).data


class StoredArray:
    """A read-only array whose items are checked each time that they are taken."""

    def __init__(self, entry: Entry, name: str, dtype: np.dtype, field: str | None) -> None:
        self._entry, self._name, self._dtype, self._field = entry, name, dtype, field
        self._places = range(entry.meta["sizes"][name] // dtype.itemsize)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, places: slice) -> np.ndarray:
        wanted, width = self._places[places], self._dtype.itemsize
        return self._items(self._entry.read(self._name, wanted.start * width, wanted.stop * width))

    def item(self, index: int) -> int:
        index = self._places[index]
        return int(self[index : index + 1][0])

    def searchsorted(self, values: tuple[int, ...]) -> np.ndarray:
        """A binary search is right if the two items beside its result are, whatever it has met on its way."""
        width = self._dtype.itemsize
        while True:
            folder = self._entry.folder
            places = self._items(self._entry.unchecked(self._name)).searchsorted(values)
            for place in places.tolist():
                self._entry.read(self._name, max(0, place - 1) * width, min(place + 1, len(self)) * width)
            if self._entry.folder is folder:  # Nothing had to be mended.
                return places

    def _items(self, data: memoryview) -> np.ndarray:
        items = np.frombuffer(data, self._dtype)
        return items[self._field] if self._field else items
