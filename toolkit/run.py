"""Read a run's folder, also while the run is live. Nothing here imports torch."""

import math
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from toolkit.checkpoint.store import Manifest
from toolkit.console import count, plural
from toolkit.errors import UsageError, suggest
from toolkit.experiment.differences import differences, stored_config
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.lock import is_live
from toolkit.experiment.metrics_file import find_record, last_record, read_records
from toolkit.metric_keys import is_test

AXES = ("steps", "tokens", "time")
_UNNOTED = "killed, or its machine went down, or its folder could not be written"
_OWN_LINES = ("state", "step", "loss", "time left", "skipped", "checkpoints", "model")


class Run:
    """A run's folder, to read from a notebook or another process."""

    def __init__(self, path: str | Path) -> None:
        self.path, self._folder = Path(path), RunFolder(path)
        if not (self._folder.private.is_dir() or self._folder.metrics.exists()):
            raise UsageError(f"{path} is not a run's folder. Give the run's --output_dir, which its summary shows.")

    @property
    def name(self) -> str:
        """Its `--log.name`, or else its folder's name."""
        record = self._folder.read("record")
        given = record["launches"][-1]["settings"].get("log.name") if record else None
        return given or self.path.resolve().name

    @property
    def config(self) -> dict[str, Any]:
        """The settings of its last launch, nested as in its config.yaml."""
        if (config := stored_config(self._folder)) is None:
            raise UsageError(f"{self.path} has no settings that can be read. A run writes them before its first step.")
        return config

    @property
    def metrics(self) -> Any:
        """A pandas DataFrame, with a row for each logged step and a column for each metric."""
        import pandas as pd

        table = pd.DataFrame(read_records(self._folder.metrics) or {"step": []})
        return table.set_index("step").apply(pd.to_numeric)

    @property
    def seconds(self) -> Any:
        """A pandas Series of the time in training up to each logged step, without evaluating, saving and pauses."""
        table = self.metrics.reindex(columns=["train/tokens", "speed/tokens_per_second"])
        tokens, speed = table["train/tokens"].ffill(), table["speed/tokens_per_second"]
        gained = tokens.diff()
        if len(table) and (step := table.index[0]) > 0:  # A branch's tokens include those of its source.
            gained.iloc[0] = tokens.iloc[0] * (step - self._start(step)) / step
        return (gained / speed.where(speed > 0)).fillna(0.0).cumsum().rename("seconds")

    def _start(self, first_logged: int) -> int:
        """The step that the run began after."""
        if record := self._folder.read("record"):
            return record["launches"][0]["step"]
        every = (stored_config(self._folder) or {}).get("log", {}).get("every")
        return max(0, first_logged - every) if every else 0

    @property
    def rollbacks(self) -> list[tuple[int, int]]:
        """Each as the step that it was made at, and the step that it returned to."""
        return [(each["at"], each["to"]) for each in self._folder.read("rollbacks", [])]

    @property
    def state(self) -> str:
        """running, stopped, finished or failed. A run that was killed has failed."""
        folder = self._folder
        noted = folder.read("status", {}).get("state")
        if is_live(folder):
            return "running"
        if noted is None:  # An evaluation leaves no such note.
            return "finished" if folder.metrics.exists() and not folder.has_trained() else "stopped"
        return "failed" if noted == "running" else noted

    def plot(self, *others: "Run", x: str = "steps", metrics: str | Sequence[str] = ()) -> Any:
        """A matplotlib Figure of this run, beside any others. `x` is steps, tokens or time."""
        from toolkit.plots import compare

        return compare([self, *others], x, [metrics] if isinstance(metrics, str) else metrics)

    def status(self) -> str:
        """What `toolkit status` prints."""
        folder, state, last = self._folder, self.state, last_record(self._folder.metrics)
        note = folder.read("status", {})
        step, total = max(note.get("step", 0), last.get("step", 0)), note.get("last_step")
        detail = {"running": folder.read("owner"), "failed": note.get("error", _UNNOTED)}
        if not note and folder.has_trained():
            detail["stopped"] = "or it has finished or failed: its status file is lost"
        lines = {"state": state + (f" ({detail[state]})" if detail.get(state) else "")}
        lines["step"] = f"{step:,}" + (f" of {total:,} ({step / total:.0%})" if total else "")
        if "train/loss_avg" in last:
            age = tqdm.format_interval(time.time() - folder.metrics.stat().st_mtime)
            speed = count(last.get("speed/tokens_per_second", math.nan))
            lines["loss"] = f"{last['train/loss_avg']:.4f} at step {last['step']:,}, {speed} tokens/s, logged {age} ago"
        scored = find_record(folder.metrics, containing=b'"eval/')[0]
        for key in scored:
            if key.startswith("eval/") and key.endswith("/loss") and key.count("/") == 2:
                name = key.split("/")[1]
                of_step = scored.get("export_step", scored["step"]) if is_test(name) else scored["step"]
                lines[f"eval/{name}" if name in _OWN_LINES else name] = f"loss {scored[key]:.4f} at step {of_step:,}"
        if state != "finished" and total and note.get("step_seconds"):
            lines["time left"] = tqdm.format_interval(max(0, total - step) * note["step_seconds"])
        skipped = last.get("train/skipped", 0)
        skipped = int(skipped) if math.isfinite(skipped) else 0
        if skipped or self.rollbacks:
            lines["skipped"] = f"{plural(skipped, 'step')}, {plural(len(self.rollbacks), 'rollback')}"
        manifests = folder.store.manifests()
        best = manifests[-1].best_step if manifests else None
        marks = [_mark(manifest, best) for manifest in manifests]
        lines["checkpoints"] = "; ".join(marks) or "none"
        if folder.model.exists():
            lines["model"] = str(folder.model)
        width = max(map(len, lines)) + 2
        return "\n".join(f"{name:<{width}}{text}" for name, text in lines.items())


def is_default_name(name: str) -> bool:
    """Whether it is that of a folder which a recipe chose, such as pretrain-3fa2b1c0."""
    return bool(re.fullmatch(r".+-[0-9a-f]{8}", name))


def in_order(runs: Sequence[Run]) -> list[Run]:
    """Default folders have no order of their own, so they go by their settings: first those with the fewest values."""
    if not all(is_default_name(run.name) for run in runs):
        return list(runs)
    columns = sorted(differences([run._folder for run in runs]).values(), key=lambda values: len(set(values)))

    def place(number: int) -> list[tuple[bool, Any]]:
        return [
            (isinstance(values[number], str), 0 if values[number] is None else values[number]) for values in columns
        ]

    return [runs[number] for number in sorted(range(len(runs)), key=place)]


def distinct_names(runs: Sequence[Run]) -> list[str]:
    """Runs that share a name go by their paths."""
    names = [run.name for run in runs]
    return [name if names.count(name) == 1 else str(run.path) for name, run in zip(names, runs, strict=True)]


def matching_keys(names: Sequence[str], logged: Sequence[str]) -> list[str]:
    """The logged keys that are one of the names, or end with one. Commas separate names too."""
    found: list[str] = []
    for given in names:
        for name in [given] if given in logged else map(str.strip, given.split(",")):
            if not (keys := [key for key in logged if f"/{key}".endswith(f"/{name}")]):
                raise UsageError(f"None of the runs has logged {name!r}. {suggest(name, logged)}")
            found += keys
    return list(dict.fromkeys(found))


def _mark(manifest: Manifest, best_step: int | None) -> str:
    text = f"{manifest.step:,}"
    if manifest.step == best_step:
        text += " (best)"
    return f"{text} (weights only)" if manifest.weights_only else text
