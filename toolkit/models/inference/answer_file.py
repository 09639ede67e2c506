"""A JSON Lines file of answers. It grows by whole rows in the prompts' order, so it is its own record of progress."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from toolkit.access import Access
from toolkit.data.readers.records import RECORD_LIMIT
from toolkit.disks import explaining_disk
from toolkit.errors import UsageError
from toolkit.side_channels import cause_of

Row = dict[str, Any]

OTHER_OUTPUT = "Nothing was changed. Name another --output, or delete this one to start again."
_START = b'{"row": '


class AnswerFile:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self._file = path, file
        self._end, self._last_is_ended = 0, True

    def rows(self) -> Iterator[Row]:
        """Those that are there. A last one that a kill has torn is passed over, and `mend_end` removes it."""
        self._file.seek(0)
        for number, line in enumerate(iter(lambda: self._file.readline(4 * RECORD_LIMIT), b""), 1):
            line = line.rstrip(b"\0")  # After a power cut, a file may end in zeros.
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith(b"\n") and _START.startswith(line[: len(_START)]):
                    return
                row = None
            if not (isinstance(row, dict) and isinstance(row.get("generation"), dict)):
                raise UsageError(f"{self.path}, line {number} is no answer that this command wrote. {OTHER_OUTPUT}")
            self._end, self._last_is_ended = self._end + len(line), line.endswith(b"\n")
            yield row

    def mend_end(self) -> None:
        """Once all the `rows` are read."""
        if self._file.seek(0, os.SEEK_END) > self._end:
            self._file.truncate(self._end)
        if not self._last_is_ended:
            self._append(b"\n")

    def add(self, rows: list[Row]) -> None:
        # Half a surrogate pair, which an id may hold, is written as JSON's escape.
        lines = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
        self._append(lines.encode(errors="backslashreplace"))

    def _append(self, rest: bytes) -> None:
        with explaining_disk(f"{self.path} could not be written", self.path.parent, "The answers in it are safe."):
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
            os.fsync(self._file.fileno())


@contextmanager
def opened_answers(path: Path, access: Access) -> Iterator[AnswerFile]:
    """Held against other writers. A new file is private unless everyone has `access` to the prompts."""
    if path.suffix.lower() != ".jsonl":
        raise UsageError(f"--output {path} will hold JSON Lines, which training tells by the name. End it in .jsonl.")
    is_new = not path.exists()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666 if access.everyone else 0o600)
    except OSError as error:
        raise UsageError(f"--output {path} cannot be written: {cause_of(error)}. Choose another.") from None
    with os.fdopen(descriptor, "r+b") as file:
        with suppress(OSError):  # A cluster's file system may have no locks.
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise UsageError(f"Another command is writing {path}. Let it end, or name another --output.") from None
        try:
            yield AnswerFile(path, file)
        finally:
            if is_new and not os.fstat(descriptor).st_size:
                path.unlink(missing_ok=True)
