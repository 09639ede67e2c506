"""Run each side of a comparison in a process of its own, taking turns."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent


class Finished(NamedTuple):
    output: str
    seconds: float
    peak_gb: float


def run(arguments: Sequence[object], **environment: str) -> Finished:
    """Run Python with the machine's default threads, and measure its wall time and peak resident memory."""
    variables = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **environment}
    with tempfile.TemporaryFile("w+") as output:
        began = time.perf_counter()
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=output, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        if process.returncode:
            sys.exit(output.read())
        return Finished(output.read(), seconds, usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024))


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the lowest and highest."""
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})"
