"""metrics.jsonl: a record for each logged step. A damaged line is passed over, with a message."""

import json
import math
import os
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

from toolkit.appended_file import AppendedFile
from toolkit.console import plural, warn_once
from toolkit.errors import some
from toolkit.files import whole_file
from toolkit.side_channels import cause_of

Record = dict[str, Any]
_BLOCK = 2**16  # Bytes.
_CHECKED = 10_000  # Records, so that a long log slows nothing down.


class MetricsFile(AppendedFile):
    """It tries the disk again with every record, since a kill would lose those that it keeps."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, f"Writing {path.name}", "record")
        self._cut_after: int | None = None
        self._replacement: tuple[int, bytes] | None = None

    def write(self, metrics: Mapping[str, float]) -> None:
        self._keep(_line(metrics))
        self.flush()

    def amend(self, metrics: Mapping[str, float]) -> None:
        """Replace the last record, if it is of the same step."""
        step = int(metrics["step"])
        if self._kept or self._cut_after is not None:
            self._forget_after(step - 1)
            self._keep(_line(metrics))
        else:
            self._replacement = step, _line(metrics)
        self.flush()

    def rewind(self, step: int) -> None:
        """Drop the records after `step`."""
        self._forget_after(step)
        self._cut_after = step if self._cut_after is None else min(step, self._cut_after)
        self.flush()

    def _forget_after(self, step: int) -> None:
        self._kept = deque(line for line in self._kept if json.loads(line)["step"] <= step)
        self._kept_bytes = sum(map(len, self._kept))

    def flush(self, now: bool = True) -> None:
        if self._kept or self._replacement or self._cut_after is not None:
            self.channel.attempt(self._write, now=now)
        self.channel.waiting = len(self._kept) + bool(self._replacement)

    def _write(self) -> None:
        if self._replacement:  # In one stroke, so that a kill leaves the old record or the new.
            step, line = self._replacement
            earlier = self.path.read_bytes()[: _end_of_steps(self.path, step - 1)] if self.path.exists() else b""
            with whole_file(self.path) as draft:
                draft.write_bytes(earlier + line)
            self._replacement = self._torn_at = None
        if self._cut_after is not None:
            if self.path.exists():
                os.truncate(self.path, _end_of_steps(self.path, self._cut_after))
            self._cut_after = self._torn_at = None
        if self._kept:
            super()._write()


def _line(metrics: Mapping[str, float]) -> bytes:
    return json.dumps({key: value if math.isfinite(value) else None for key, value in metrics.items()}).encode() + b"\n"


def _parse(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not (isinstance(record, dict) and type(record.get("step")) is int):
        return None
    if not all(value is None or isinstance(value, int | float) for value in record.values()):
        return None
    return {key: math.nan if value is None else value for key, value in record.items()}


def find_record(path: Path, step: float = math.inf, containing: bytes = b"") -> tuple[Record, int]:
    """The last whole record up to `step` whose line has `containing`, and the offset of its end.

    The file is read from its end, so that a long log costs nothing.
    """
    with _passing_over(path):
        return next((each for each in _backwards(path, containing) if each[0]["step"] <= step), ({}, 0))
    return {}, 0


@contextmanager
def _passing_over(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warn_once(f"{path} is ignored, since it cannot be read: {cause_of(error)}.")


def last_record(path: Path, step: float = math.inf) -> Record:
    """Like `find_record`, and it also reports damage among the lines before."""
    with _passing_over(path):
        for _ in islice(_backwards(path), _CHECKED):
            pass
    return find_record(path, step)[0]


def first_record(path: Path) -> Record:
    with _passing_over(path), suppress(FileNotFoundError), path.open("rb") as file:
        return next(filter(None, map(_parse, file)), {})
    return {}


def _end_of_steps(path: Path, step: int) -> int:
    """Where the records up to `step` end. A later one whose number was damaged into a lower one is none."""
    for record, end in _backwards(path):
        if record["step"] <= step:
            before = [earlier["step"] for earlier, _ in islice(_backwards(path, end=end), 1, 3)]
            if len(before) < 2 or record["step"] > min(before):
                return end
    return 0


def _backwards(path: Path, containing: bytes = b"", end: int | None = None) -> Iterator[tuple[Record, int]]:
    """Each record with the offset of its end."""
    for line, line_end in _lines_backwards(path, end) if path.exists() else ():
        if containing not in line or not line.strip():
            continue
        if record := _parse(line):
            yield record, line_end
        else:
            warn_once(f"{path} has a damaged line, which is ignored.", about=path.stat().st_mtime_ns)


def _lines_backwards(path: Path, end: int | None) -> Iterator[tuple[bytes, int]]:
    """A last line that has no end yet is none. A live run may cut the file short meanwhile."""
    with path.open("rb") as file:
        start, rest = end or file.seek(0, os.SEEK_END), b""
        while start:
            size = min(start, max(_BLOCK, len(rest)))
            start = file.seek(start - size)
            text = file.read(size) + rest
            *lines, unended = text.split(b"\n")
            line_end = start + len(text) - len(unended)
            rest = lines.pop(0) + b"\n" if start and lines else b""  # It may begin in an earlier block.
            for line in reversed(lines):
                yield line, line_end
                line_end -= len(line) + 1


def read_records(path: Path) -> list[Record]:
    """All whole records, in the order of their steps."""
    lines: list[bytes] = []
    with _passing_over(path):
        lines = path.read_bytes().split(b"\n")[:-1] if path.exists() else []
    parsed = {number: _parse(line) for number, line in enumerate(lines, 1) if line.strip()}
    whole = _in_order({number: record for number, record in parsed.items() if record})
    if damaged := [number for number in parsed if number not in whole]:
        warn_once(f"{path} has {plural(len(damaged), 'damaged line')}, ignored: line {some(damaged)}.", path.absolute())
    return list(whole.values())


def _in_order(records: dict[int, Record]) -> dict[int, Record]:
    """The most records whose steps rise. A damaged digit in a step's number leaves a line that still parses."""
    if all(earlier["step"] < later["step"] for earlier, later in pairwise(records.values())):
        return records
    ends: list[int] = []  # For each length, the line that ends the best rising series of that length.
    previous: dict[int, int | None] = {}
    for number, record in records.items():
        length = bisect_left(ends, record["step"], key=lambda line: records[line]["step"])
        previous[number] = ends[length - 1] if length else None
        ends[length : length + 1] = [number]
    series = [ends[-1]]
    while (earlier_line := previous[series[-1]]) is not None:
        series.append(earlier_line)
    return {number: records[number] for number in reversed(series)}
