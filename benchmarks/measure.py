"""Run a script in a process of its own, and time the lines in which it reports its steps."""

import os
import re
import runpy
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
_STEP = re.compile(r"step (\d+)\S*\s+loss (\S+)")


class Failed(SystemExit):
    """With the script's output. Uncaught, it prints that and ends the benchmark."""


class Finished(NamedTuple):
    output: str
    times: dict[int, float]
    losses: dict[int, float]
    peak_gb: float

    def step_seconds(self) -> list[float]:
        """From each reported step to the next. It is wall time, so logging and all else between steps counts."""
        return [(self.times[b] - self.times[a]) / (b - a) for a, b in pairwise(self.times)]


def run(arguments: Sequence[object], **environment: str) -> Finished:
    """With the machine's default threads. The peak is the process's resident memory, or what it reserved on a GPU."""
    variables = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1", **environment}
    command = [sys.executable, __file__, *map(str, arguments)]
    lines, times, losses = [], {}, {}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=variables) as job:
        for line in job.stdout or ():
            lines.append(line)
            if step := _STEP.match(line):
                times[int(step[1])], losses[int(step[1])] = time.perf_counter(), float(step[2])
    if job.returncode:
        raise Failed("".join(lines))
    return Finished("".join(lines), times, losses, figure("".join(lines), "peak bytes") / 1e9)


def figure(output: str, label: str) -> float:
    """The number after the last `label` in a script's output."""
    return float(re.findall(rf"{label} ([-+.\de]+)", output)[-1])


def spread(values: Sequence[float], digits: int = 2) -> str:
    """The median, with the lowest and highest."""
    low, middle, high = (f"{value:,.{digits}f}" for value in (min(values), statistics.median(values), max(values)))
    return f"{middle} ({low} to {high})"


def _host() -> None:
    sys.argv.pop(0)
    runpy.run_path(sys.argv[0], run_name="__main__")
    import torch

    from toolkit.distributed.device import peak_memory

    print("peak bytes", peak_memory(torch.device("cuda" if torch.cuda.is_initialized() else "cpu")))


if __name__ == "__main__":
    _host()
