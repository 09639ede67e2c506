"""Run scripts in processes of their own, and time the lines in which they report their steps."""

import os
import re
import runpy
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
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
    """At each reported step, the seconds for which the script had been let run."""
    losses: dict[int, float]
    peak_gb: float

    def step_seconds(self) -> list[float]:
        """From each reported step to the next. It is wall time, so logging and all else between steps counts."""
        return [(self.times[b] - self.times[a]) / (b - a) for a, b in pairwise(self.times)]


class Script:
    """With the machine's default threads. The peak is the process's resident memory, or what it reserved on a GPU."""

    def __init__(self, arguments: Sequence[object], **environment: str) -> None:
        variables = {**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONUNBUFFERED": "1", **environment}
        self._start = partial(
            subprocess.Popen,
            [sys.executable, __file__, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=variables,
        )
        self._job: subprocess.Popen[str] | None = None
        self._lines: list[str] = []
        self._times: dict[int, float] = {}
        self._losses: dict[int, float] = {}
        self._seconds = 0.0

    def advance(self, pauses: bool) -> bool:
        """Let it run until it reports a step. False once it has ended."""
        began = time.perf_counter()
        self._job = job = self._job or self._start(start_new_session=pauses)  # Its workers are paused with it.
        if pauses:
            self.signal(signal.SIGCONT)
        for line in job.stdout or ():
            self._lines.append(line)
            if step := _STEP.match(line):
                if pauses:
                    self.signal(signal.SIGSTOP)
                self._seconds += time.perf_counter() - began
                self._times[int(step[1])], self._losses[int(step[1])] = self._seconds, float(step[2])
                return True
        if job.wait():
            raise Failed("".join(self._lines))
        return False

    def signal(self, number: int) -> None:
        if self._job and self._job.returncode is None:
            with suppress(ProcessLookupError):  # One that runs alone has no group of its own, and ends with ours.
                os.killpg(self._job.pid, number)

    def finished(self) -> Finished:
        output = "".join(self._lines)
        return Finished(output, self._times, self._losses, figure(output, "peak bytes") / 1e9)


def alternate(scripts: Sequence[Script]) -> list[Finished]:
    """All stay alive and take one step in turn, so that a machine whose speed drifts is the same for each."""
    running = list(scripts)
    try:
        while running:
            running = [script for script in running if script.advance(pauses=len(scripts) > 1)]
    finally:
        for script in running:
            script.signal(signal.SIGKILL)
    return [script.finished() for script in scripts]


def run(arguments: Sequence[object], **environment: str) -> Finished:
    return alternate([Script(arguments, **environment)])[0]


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
