"""Read metrics.jsonl from its end, so that a long log costs nothing."""

import json
import math
import mmap
from pathlib import Path
from typing import Any


def find_record(path: Path, step: float = math.inf, containing: bytes = b"") -> tuple[dict[str, Any], int]:
    """The last whole record up to `step` whose line has `containing`, and the offset of its end."""
    if not path.exists() or not path.stat().st_size:
        return {}, 0
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        end = text.rfind(b"\n") + 1
        while end and (found := text.rfind(containing or b"\n", 0, end)) >= 0:
            start, end = text.rfind(b"\n", 0, found) + 1, text.find(b"\n", found) + 1
            try:
                record = json.loads(text[start:end])
            except ValueError:  # What a power cut leaves of the last lines.
                record = {"step": math.nan}
            if record["step"] <= step:
                return {key: math.nan if value is None else value for key, value in record.items()}, end
            end = start
    return {}, 0
