"""Train with a recipe, and search its learning rate. What has finished is never run again."""

import json
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from toolkit import Run

ROOT = Path(__file__).resolve().parents[2]
RATES = (1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 1e-2, 3e-2)
SEEDS = (0, 1, 2)
SHARED = "--precision fp32 --workers 0 --tune_allocator true --log.tensorboard false --checkpoint.minutes 5"


def train(recipe: str, folder: Path, flags: str, *more: object) -> Path:
    """Returns the run's folder. Paths go into `more`, since they may have spaces."""
    if (folder / "model").is_dir() and Run(folder).state == "finished":
        return folder
    command = [
        sys.executable,
        ROOT / f"recipes/{recipe}.py",
        *f"{SHARED} {flags}".split(),
        *more,
        "--output_dir",
        folder,
    ]
    folder.parent.mkdir(parents=True, exist_ok=True)
    output, began = folder.with_name(f"{folder.name}.log"), time.monotonic()
    with output.open("a") as file:
        status = subprocess.run(list(map(str, command)), stdout=file, stderr=subprocess.STDOUT, check=False).returncode
    if status or Run(folder).state != "finished":
        sys.exit(f"{folder} did not finish. {output} says why.")
    shutil.rmtree(folder / "checkpoints")
    print(f"{folder.name}: {time.monotonic() - began:.0f} s", flush=True)
    return folder


def last(folder: Path, metric: str) -> float:
    return float(Run(folder).metrics[metric].dropna().iloc[-1])


def search_rate(name: str, badness: Callable[[float], float], first: float) -> float:
    """From `first` and its neighbours among `RATES`, on until the best has a worse one on each side."""
    best, found = RATES.index(first), dict[int, float]()
    while untried := [at for at in (best, best - 1, best + 1) if at not in found and 0 <= at < len(RATES)]:
        found[untried[0]] = badness(RATES[untried[0]])
        best = min(found, key=found.__getitem__)
    tried = ", ".join(f"{abs(found[at]):.3f} at {RATES[at]:g}" for at in sorted(found))
    print(f"{name}, on the validation set: {tried}", flush=True)
    return RATES[best]


def remembered(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        write_text(path, json.dumps(compute()))
    return json.loads(path.read_text())


def write_rows(path: Path, rows: Iterable[dict[str, Any]]) -> Path:
    write_text(path, "".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_text(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".draft")
    draft.write_text(text)
    draft.replace(path)


def read_rows(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def say_table(heading: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(map(str, cells))} |")
