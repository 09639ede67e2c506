"""Read a run's folder, also while the run is live. Nothing here imports torch."""

import math
import time
from pathlib import Path
from typing import Any

from tqdm import tqdm

from toolkit.checkpoint.store import Manifest
from toolkit.console import count, plural
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import find_record, last_record, read_records
from toolkit.metric_keys import is_test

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
    def metrics(self) -> Any:
        """A pandas DataFrame, with a row for each logged step and a column for each metric."""
        import pandas as pd

        table = pd.DataFrame(read_records(self._folder.metrics) or {"step": []})
        return table.set_index("step").apply(pd.to_numeric)

    @property
    def rollbacks(self) -> list[tuple[int, int]]:
        """Each as the step that it was made at, and the step that it returned to."""
        return [(each["at"], each["to"]) for each in self._folder.read("rollbacks", [])]

    @property
    def state(self) -> str:
        """running, stopped, finished or failed. A run that was killed has failed."""
        folder = self._folder
        noted = folder.read("status", {}).get("state")
        if folder.is_live():
            return "running"
        if noted is None:  # An evaluation leaves no such note.
            return "finished" if folder.metrics.exists() and not folder.has_trained() else "stopped"
        return "failed" if noted == "running" else noted

    def plot(self, *others: "Run") -> Any:
        """A matplotlib Figure of this run, beside any others."""
        from toolkit.plots import compare

        return compare([self, *others])

    def status(self) -> str:
        """What `toolkit status` prints."""
        folder, state, last = self._folder, self.state, last_record(self._folder.metrics)
        note = folder.read("status", {})
        step, total = max(note.get("step", 0), last.get("step", 0)), note.get("last_step")
        detail = {"running": folder.read("owner"), "failed": note.get("error", _UNNOTED)}
        if not note and folder.has_trained():
            detail["stopped"] = "or it has finished or failed: its note is lost"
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


def _mark(manifest: Manifest, best_step: int | None) -> str:
    text = f"{manifest.step:,}"
    if manifest.step == best_step:
        text += " (best)"
    return f"{text} (weights only)" if manifest.weights_only else text
