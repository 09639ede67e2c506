"""A figure that compares runs."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from toolkit.errors import UsageError, import_extra
from toolkit.metric_keys import is_test

if TYPE_CHECKING:
    from toolkit.run import Run

_PANELS = {
    "train/grad_norm": "gradient norm",
    "train/lr": "learning rate",
    "speed/tokens_per_second": "tokens per second",
}
_SCORES = ("rougeL", "bleu", "f1", "accuracy")


def compare(runs: Sequence["Run"]) -> Any:
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    tables = [run.metrics for run in runs]
    for run, table in zip(runs, tables, strict=True):
        if "train/loss_avg" not in table:
            raise UsageError(f"{run.path} has logged no training step yet. Try again after its first log.")
    scored = [column for table in tables for column in table if column.startswith("eval/") and column.count("/") == 2]
    sets = [name for name in dict.fromkeys(column.split("/")[1] for column in scored) if not is_test(name)]
    score = next((name for name in _SCORES if sets and f"eval/{sets[0]}/{name}" in scored), None)
    panels = {"train/loss_avg": "training loss", **{f"eval/{name}/loss": f"{name} loss" for name in sets[:4]}}
    panels |= ({f"eval/{sets[0]}/{score}": f"{sets[0]} {score}"} if score else {}) | _PANELS

    class Figure(figures.Figure):  # type: ignore[name-defined]
        def _repr_png_(self) -> bytes:  # A notebook then shows it, whether or not pyplot was ever used.
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    columns = 2 if len(panels) == 4 else 3
    rows = math.ceil(len(panels) / columns)
    figure = Figure(figsize=(4.2 * columns, 2.9 * rows + 0.5), dpi=110, layout="constrained")
    names = [run.name for run in runs]
    names = [name if names.count(name) == 1 else str(run.path) for name, run in zip(names, runs, strict=True)]
    for place, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, xlabel="step", sharex=figure.axes[0] if figure.axes else None)
        axes.set_title(title, loc="left", fontweight="bold", fontsize=11, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for number, table in enumerate(tables):
            values = table[key].dropna() if key in table else table.iloc[:0, 0]
            marker = "o" if len(values) <= 20 else None
            axes.plot(values, color=f"C{number}", linewidth=1.4, marker=marker, markersize=3)
        if key == "train/grad_norm" and axes.dataLim.y1 > 30 * axes.dataLim.y0:
            axes.set_yscale("log")
        elif key in _PANELS:
            axes.set_ylim(bottom=0)
    marks: dict[str, Any] = {}
    for number, (run, table) in enumerate(zip(runs, tables, strict=True)):
        marks |= _mark_trouble(figure.axes[0], run, table, f"C{number}")
    handles, labels = [*figure.axes[0].lines, *marks.values()], [*names, *marks]
    drawn = figure.legend(handles, labels, loc="outside upper center", ncols=min(5, len(labels)), frameon=False)
    for text in drawn.get_texts():
        text.set_parse_math(False)
    return figure


def _mark_trouble(axes: Any, run: "Run", table: Any, colour: str) -> dict[str, Any]:
    """Skips are marked at the log that followed them. A rollback shades the steps that were taken again."""
    marks, counted = {}, table.reindex(columns=["train/skipped"])["train/skipped"].dropna()
    steps = counted.index[counted.diff().fillna(counted) > 0]
    if len(steps):
        heights = table["train/loss_avg"].ffill().bfill()[steps]
        marks["skipped steps"] = axes.scatter(steps, heights, marker="x", color="black", s=28, linewidths=1.2, zorder=3)
    for origin, target in run.rollbacks:
        marks["rollback"] = axes.axvspan(target, origin, color=colour, alpha=0.15, linewidth=0)
    return marks
