"""The table of `toolkit compare`: a row for each run."""

import csv
import io
import math
import re
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
from safetensors import SafetensorError, safe_open
from tqdm import tqdm

from toolkit.console import count, printable
from toolkit.experiment.differences import differences, stored_config
from toolkit.experiment.folder import RunFolder
from toolkit.experiment.metrics_file import Record, read_records
from toolkit.metric_keys import is_test, usual_mode
from toolkit.run import Run, distinct_names, matching_keys

_TRAINING_LOSS = "train/loss_avg"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001 (Excel takes the wide signs too.)

Columns = dict[Any, list[str]]
"""Under a title, or under a title and a subtitle."""


class Scores(NamedTuple):
    """What a run has logged of one metric."""

    start: float | None = None
    best: float | None = None
    best_step: int | None = None
    last: float | None = None
    last_step: int | None = None


@dataclass
class Comparison:
    """Each column has a value for each run, which is None where there is nothing to show."""

    names: list[str]
    settings: dict[str, list[Any]]
    progress: dict[str, list[Any]]
    scores: dict[str, list[Scores]]

    @classmethod
    def of(cls, runs: Sequence[Run], metrics: Sequence[str] = ()) -> "Comparison":
        """Without `metrics`, it has the training loss and every score of an evaluation."""
        folders = [RunFolder(run.path) for run in runs]
        logs = [read_records(folder.metrics) for folder in folders]
        logged = list(dict.fromkeys(key for records in logs for record in records for key in record))
        usual = [key for key in logged if key == _TRAINING_LOSS] + [key for key in logged if key.startswith("eval/")]
        rows = [_progress(*each) for each in zip(runs, folders, logs, strict=True)]
        modes = [_chosen_mode(folder) for folder in folders]
        scores = {
            key: [_scores(records, key, mode) for records, mode in zip(logs, modes, strict=True)]
            for key in matching_keys(metrics, logged) or usual
        }
        progress = {name: [row[name] for row in rows] for name in rows[0]}
        return cls(distinct_names(runs), differences(folders), progress, scores)

    def text(self) -> str:
        """Three tables. One that is wider than the terminal goes on below."""
        tables = self._tables([{name: _each(str, values)} for name, values in self.settings.items()])
        if not tables and len(self.names) > 1:
            tables.append("No setting differs.")
        tables += self._tables([{name: cells} for name, cells in self._progress_columns().items()])
        tables += self._tables([_score_columns(key, scores) for key, scores in self.scores.items()])
        return "\n\n".join(tables)

    def _progress_columns(self) -> dict[str, list[str]]:
        progress = self.progress
        steps = zip(progress["step"], progress["last step"], strict=True)
        columns = {
            "state": progress["state"],
            "step": [f"{step:,}" if last in (None, step) else f"{step:,} of {last:,}" for step, last in steps],
            "parameters": _each(count, progress["parameters"]),
            "trained": _each(count, progress["trained parameters"]),
            "tokens": _each(count, progress["tokens"]),
            "time": _each(tqdm.format_interval, [each and round(each) for each in progress["seconds"]]),
        }
        if progress["trained parameters"] == progress["parameters"] or not any(progress["trained parameters"]):
            del columns["trained"]
        return columns | {
            name: _each(count, progress[name]) for name in ("skipped", "rollbacks") if any(progress[name])
        }

    def _tables(self, groups: list[Columns]) -> list[str]:
        """The columns of a group stay together."""
        width, parts = shutil.get_terminal_size((120, 24)).columns, groups[:1]
        for group in groups[1:]:
            if max(map(len, self._table(parts[-1] | group).splitlines())) <= width:
                parts[-1] = parts[-1] | group
            else:
                parts.append(group)
        return [self._table(columns) for columns in parts]

    def _table(self, columns: Columns) -> str:
        table = pd.DataFrame(columns, index=self.names).map(_cell).rename(index=_one_line, columns=_cell)
        with pd.option_context("display.unicode.east_asian_width", True):
            return "\n".join(line.rstrip() for line in table.to_string().splitlines())

    def csv(self) -> str:
        """Numbers are in full. A text that a spreadsheet would run as a formula gets an apostrophe in front."""
        columns = {"run": self.names, **self.progress}
        columns |= {f"setting {name}" if name in columns else name: values for name, values in self.settings.items()}
        for key, scores in self.scores.items():
            for field, values in zip(Scores._fields, zip(*scores, strict=True), strict=True):
                if any(value is not None for value in values):
                    columns[f"{key} {field.replace('_', ' ')}"] = list(values)
        writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
        writer.writerows(map(_inert, row) for row in (columns, *zip(*columns.values(), strict=True)))
        return text.getvalue()


def _progress(run: Run, folder: RunFolder, records: list[Record]) -> dict[str, Any]:
    state, status, size = run.state, folder.read("status", {}), folder.read("parameters", {})
    last = next((record for record in reversed(records) if "train/tokens" in record), {})
    return {
        "state": state,
        "step": records[-1]["step"] if records else status.get("step", 0),
        "last step": None if state == "finished" else status.get("last_step"),
        "parameters": size.get("all") or _exported_parameters(folder),
        "trained parameters": size.get("trained"),
        "tokens": last.get("train/tokens"),
        "seconds": float(run.seconds.iloc[-1]) if last else None,
        "skipped": last.get("train/skipped"),
        "rollbacks": len(run.rollbacks),
    }


def _exported_parameters(folder: RunFolder) -> int | None:
    """For a run that has noted no count. Only the files' headers are read."""
    total = 0
    for path in folder.model.glob("model*.safetensors"):
        try:
            with safe_open(path, "numpy") as file:
                total += sum(math.prod(file.get_slice(name).get_shape()) for name in file.keys())  # noqa: SIM118
        except (OSError, SafetensorError):
            return None
    return total or None


def _chosen_mode(folder: RunFolder) -> tuple[str, str] | None:
    """The run's --checkpoint.best and its direction, where it has named one."""
    checkpoint = (stored_config(folder) or {}).get("checkpoint", {})
    return (checkpoint.get("best") or "loss", checkpoint["best_mode"]) if checkpoint.get("best_mode") else None


def _scores(records: list[Record], key: str, chosen: tuple[str, str] | None) -> Scores:
    """As for the best checkpoint, the baseline is never the best, and the loss decides between equal scores."""
    scored = {record["step"]: record for record in records if key in record}
    values = {step: record[key] for step, record in scored.items()}
    has_baseline = records and "train/tokens" in records[0] and "train/loss" not in records[0]
    start = values.pop(records[0]["step"], None) if has_baseline else None
    if not values:
        return Scores(start)
    last, name = max(values), key.split("/")[1] if key.startswith("eval/") else ""
    if is_test(name):  # It is scored with the weights that the run ends with.
        return Scores(last=values[last], last_step=scored[last].get("export_step", last))
    scores = Scores(start, last=values[last], last_step=last)
    mode = chosen[1] if chosen and f"/{key}".endswith(f"/{chosen[0]}") else usual_mode(key)
    finite = [step for step, value in values.items() if math.isfinite(value)]
    if not (mode and finite):
        return scores
    sign = 1 if mode == "min" else -1
    step = min(finite, key=lambda step: (sign * values[step], scored[step].get(f"eval/{name}/loss", 0.0)))
    return scores._replace(best=values[step], best_step=step)


def _each(spell: Callable[[Any], str], values: list[Any]) -> list[str]:
    return ["-" if value is None else spell(value) for value in values]


def _score_columns(key: str, scores: list[Scores]) -> Columns:
    columns = {}
    if any(each.start is not None for each in scores):
        columns["start"] = [_number(each.start) for each in scores]
    if any(each.best is not None for each in scores):
        columns["best (step)"] = [_best(each) for each in scores]
    columns["last"] = [_number(each.last) for each in scores]
    return {(key.removeprefix("eval/"), name): cells for name, cells in columns.items()}


def _number(value: float | None) -> str:
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 100 else f"{value:.5g}"


def _best(scores: Scores) -> str:
    return "-" if scores.best is None else f"{_number(scores.best)} ({scores.best_step:,})"


def _one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def _cell(text: str) -> str:
    return f" {_one_line(text)}"


def _inert(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return printable(f"'{value}" if _FORMULA.match(value) else value)
