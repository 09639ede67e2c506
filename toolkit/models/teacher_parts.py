"""A teacher's answers for one set of rows, in parts with checksums. docs/reference/formats.md describes the format."""

import hashlib
import io
import math
import os
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

import numpy as np

from toolkit import migration
from toolkit.checksums import BLOCK, WIDTH, block_checksums, blocks_around, checksums_size
from toolkit.errors import TrainingError
from toolkit.files import fingerprint, whole_file, write_atomically
from toolkit.side_channels import cause_of

T = TypeVar("T")

SMALL = 2**28  # Bytes. A set of answers up to this size is also checked whole at each launch.
_PREAMBLE = 10  # Bytes of a .npy file, of which the last two give the size of the header that follows.


class RowIndex(NamedTuple):
    """Which rows a store answers, and where each one's answers are."""

    digest: str
    rows_per_part: int
    ends: np.ndarray
    """The number of targets before each row, and last the number of all."""


class _Layout(NamedTuple):
    """Of a part's file."""

    header: int
    end: int
    """Of the answers."""
    has_checksums: bool
    """Whether they follow the answers."""


def npy_bytes(values: np.ndarray) -> bytes:
    """Saved straight to a full disk, an array fails without the cause."""
    buffer = io.BytesIO()
    np.save(buffer, values)
    return buffer.getvalue()


class AnswerStore:
    """Each part appears whole or not at all, and whatever is read of it is checked.

    A checksum also depends on the teacher, the rows and the part's number, so a part vouches for all three.
    """

    def __init__(self, folder: Path, index: RowIndex, teacher: Mapping[str, Any], vocabulary: int) -> None:
        """`teacher` is what teacher.json holds."""
        self.folder, self.index, self.ends, self._teacher = folder, index, index.ends, teacher
        self.parts = range(math.ceil(len(self) / index.rows_per_part))
        k, id_type = teacher["top_k"], "<u2" if vocabulary <= 2**16 else "<u4"
        self.entry = np.dtype([("ids", id_type, (k,)), ("log_probs", "<f2", (k + 1,)), ("loss", "<f4")])
        self._vocabulary, self._marker = vocabulary, folder / "damaged"
        made_with = [teacher.get(name) for name in ("teacher", "teacher files", "tokenizer", "temperature", "top_k")]
        if "quantize" in teacher:
            made_with.append(teacher["quantize"])
        self._key = fingerprint(
            made_with, index.digest, index.rows_per_part, hashlib.sha256(self.ends.data).hexdigest()
        )

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        part = row // self.index.rows_per_part
        begin, end = (self.ends[row : row + 2] - self.ends[self.rows(part).start]).tolist()
        return self.read(part, begin, end)

    @property
    def size(self) -> int:
        return int(self.ends[-1]) * self.entry.itemsize

    def path(self, part: int) -> Path:
        return self.folder / f"part-{part:06d}.npy"

    def checksums_path(self, part: int) -> Path:
        """For a part that was written without checksums, and is never rewritten."""
        return self.path(part).with_suffix(".crc")

    def rows(self, part: int) -> range:
        size = self.index.rows_per_part
        return range(part * size, min((part + 1) * size, len(self)))

    def targets(self, part: int) -> int:
        rows = self.rows(part)
        return int(self.ends[rows.stop] - self.ends[rows.start])

    def encoded(self, part: int, answers: np.ndarray) -> bytes:
        content = npy_bytes(answers)
        return content + block_checksums(content, self._seed(part))

    def read(self, part: int, begin: int, end: int) -> np.ndarray:
        """The answers for a part's targets from `begin` to `end`. Scoring them again takes a launch of its own."""
        if (answers := self._checked(part, begin, end)) is not None:
            return answers
        step = f"Run the same command with --teacher.name {self._teacher['name']}, which scores it again and resumes."
        try:
            self._marker.write_bytes(b"")
        except OSError as error:
            fix = "Delete that file. If the cache is read-only, copy it first."
            step = f"The damage cannot be recorded there: {cause_of(error)}. {fix} {step}"
        raise TrainingError(f"{self.path(part)} is damaged. {step}")

    # What a launch finds out

    def absent(self) -> list[int]:
        names = {path.name for path in self.folder.iterdir()}
        return [part for part in self.parts if self.path(part).name not in names]

    def misfits(self) -> list[int]:
        """The parts whose files have a size that cannot be right. A header takes a few times 64 bytes."""
        sizes = {path.name: path.stat().st_size for path in self.folder.glob("part-*.npy")}
        found = []
        for part in self.parts:
            size, answers = sizes.get(self.path(part).name), self.targets(part) * self.entry.itemsize
            ends = range(answers + 128, answers + 320, 64)
            if size is not None and not any(size in (end, end + checksums_size(end)) for end in ends):
                found.append(part)
        return found

    def suspects(self) -> list[int]:
        """The parts to read whole. Damage that a run has met casts doubt on all of them, once."""
        there = {self.path(part).name: part for part in sorted(set(self.parts) - set(self.absent()))}
        if self.size <= SMALL:
            return list(there.values())
        if not self._marker.exists():
            return self.misfits()
        noted = self._marker.read_text("ascii", "replace").split()
        if noted and there.keys() >= set(noted):
            return sorted({*self.misfits(), *(there[name] for name in noted)})
        return list(there.values())

    def note_damaged(self, parts: list[int]) -> None:
        """So that later launches look at just these again."""
        with suppress(OSError):
            if parts:
                write_atomically(self._marker, "\n".join(self.path(part).name for part in parts))
            elif self._marker.exists():
                self._marker.unlink()

    def is_whole(self, part: int) -> bool:
        answers = self._checked(part, 0, self.targets(part))
        if answers is not None and self.lacks_checksums(part):
            return migration.are_plausible(answers, self._vocabulary)
        return answers is not None

    def without_checksums(self) -> list[int]:
        """The parts that have yet to gain them."""
        if migration.has_checksums(self._teacher):
            return []
        return [part for part in self.parts if self.lacks_checksums(part)]

    def lacks_checksums(self, part: int) -> bool:
        layout = None if self.checksums_path(part).exists() else self._with_file(part, self._layout)
        return layout is not None and not layout.has_checksums

    def add_checksums(self, part: int) -> None:
        with whole_file(self.checksums_path(part), replaces=False) as draft:
            draft.write_bytes(block_checksums(self.path(part).read_bytes(), self._seed(part)))

    def is_vouched_for(self) -> bool:
        """Whether a part was made for this teacher and this index. It tries several, as some may be damaged."""
        absent = set(self.absent())
        for part in [part for part in self.parts if part not in absent and self.targets(part)][:16]:
            places = {0, self.targets(part) // 2, self.targets(part) - 1}
            if not self.lacks_checksums(part) and any(self._checked(part, at, at + 1) is not None for at in places):
                return True
        return False

    # A part's file

    def _seed(self, part: int) -> int:
        return zlib.crc32(f"{self._key} {part}".encode())

    def _with_file(self, part: int, action: Callable[[int, BinaryIO], T | None]) -> T | None:
        """None if the file is gone."""
        try:
            with self.path(part).open("rb") as file:
                return action(part, file)
        except FileNotFoundError:
            return None
        except OSError as error:
            raise TrainingError(
                f"{self.path(part)} cannot be read: {cause_of(error)}. If that lasts, delete it, and run the same "
                f"command with --teacher.name {self._teacher['name']}."
            ) from None

    def _layout(self, part: int, file: BinaryIO) -> _Layout | None:
        """None if the file has another size than its answers need."""
        header = _PREAMBLE + int.from_bytes(_bytes_at(file, _PREAMBLE - 2, _PREAMBLE), "little")
        end, size = header + self.targets(part) * self.entry.itemsize, os.fstat(file.fileno()).st_size
        return _Layout(header, end, size > end) if size in (end, end + checksums_size(end)) else None

    def _checked(self, part: int, begin: int, end: int) -> np.ndarray | None:
        """None if they are damaged."""

        def read(part: int, file: BinaryIO) -> np.ndarray | None:
            if not (layout := self._layout(part, file)):
                return None
            first, last = (layout.header + place * self.entry.itemsize for place in (begin, end))
            blocks = blocks_around(first, last)
            start = blocks.start * BLOCK
            data = _bytes_at(file, start, min(blocks.stop * BLOCK, layout.end))
            low, high = blocks.start * WIDTH, blocks.stop * WIDTH
            if layout.has_checksums:
                stored = _bytes_at(file, layout.end + low, layout.end + high)
            elif self.checksums_path(part).exists():
                with self.checksums_path(part).open("rb") as beside:
                    stored = _bytes_at(beside, low, high)
            elif migration.has_checksums(self._teacher):
                return None
            else:
                stored = None
            if stored is not None and stored != block_checksums(data, self._seed(part)):
                return None
            return np.frombuffer(data, self.entry, end - begin, first - start)

        return self._with_file(part, read)


def _bytes_at(file: BinaryIO, begin: int, end: int) -> bytes:
    file.seek(begin)
    return file.read(end - begin)
