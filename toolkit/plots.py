"""A figure that compares runs."""

import io
import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from toolkit.console import count, log, printable
from toolkit.errors import UsageError, import_extra, some, suggest
from toolkit.experiment.differences import differences
from toolkit.experiment.folder import RunFolder
from toolkit.metric_keys import is_test, usual_mode
from toolkit.run import AXES, Run, distinct_names, is_default_name, matching_keys

_LOSS = "train/loss_avg"
_FROM_ZERO = {
    "train/grad_norm": "gradient norm",
    "train/lr": "learning rate",
    "speed/tokens_per_second": "tokens per second",
}
_SCORES = ("exact_match", "rougeL", "bleu", "f1", "accuracy")
_STYLES = (("-", "o"), ((0, (4, 1.5)), "s"), ((0, (1, 1)), "^"), ((0, (5, 1, 1, 1)), "D"))  # For each ten colours.
_FEW = 5  # So many runs have their names in a row above the panels. More have a column beside them.
_MOST_POINTS = 300  # Of a curve among many. More are averaged, or one run's noise would cover the others.
_LABEL = 64  # Characters in a line of the legend.


@dataclass
class _Curves:
    """One run's part of the figure."""

    run: Run
    table: Any
    x: Any
    """For each logged step, its place on the horizontal axis."""
    number: int

    @property
    def colour(self) -> str:
        return f"C{self.number % 10}"

    def draw(self, axes: Any, key: str, is_crowded: bool) -> None:
        values = self.table.reindex(columns=[key])[key].dropna()
        x, y = self.x[values.index].to_numpy(), values.to_numpy()
        if is_crowded and len(y) > _MOST_POINTS:
            x, y = (np.array([part.mean() for part in np.array_split(each, _MOST_POINTS)]) for each in (x, y))
        dashes, marker = _STYLES[self.number // 10 % len(_STYLES)]
        marker = marker if len(y) <= (10 if is_crowded else 20) else ""
        axes.plot(x, y, color=self.colour, linestyle=dashes, linewidth=1.4, marker=marker, markersize=3)

    def mark_trouble(self, axes: Any) -> dict[str, Any]:
        """Skips are marked at the log that followed them. A rollback shades the steps that were taken again."""
        table, marks = self.table.reindex(columns=["train/skipped", _LOSS]), {}
        counted = table["train/skipped"].dropna()
        steps = counted.index[counted.diff().fillna(counted) > 0]
        if len(steps):
            heights = table[_LOSS].ffill().bfill()[steps]
            style = {"marker": "x", "color": "black", "s": 28, "linewidths": 1.2, "zorder": 3}
            marks["skipped steps"] = axes.scatter(self.x[steps], heights, **style)
        for origin, target in self.run.rollbacks:
            span = [target, origin] if self.x.name == "steps" else np.interp([target, origin], self.x.index, self.x)
            marks["rollback"] = axes.axvspan(*span, color=self.colour, alpha=0.15, linewidth=0)
        return marks


def compare(runs: Sequence[Run], x: str = "steps", metrics: Sequence[str] = ()) -> Any:
    figures = import_extra("matplotlib.figure", "plots", "Plotting")
    if x not in AXES:
        raise UsageError(f"The axis cannot be {x!r}. {suggest(x, AXES)}")
    logged = [(run, table) for run in runs if len(table := run.metrics)]
    if not logged:
        raise UsageError(f"{runs[0].path} has logged no training step yet. Try again after its first log.")
    if len(logged) < len(runs):
        silent = [run.path for run in runs if all(run is not other for other, _ in logged)]
        log.warning("Left out, with nothing logged yet: %s.", some(silent))
    curves = [_Curves(run, table, _places(run, table, x), number) for number, (run, table) in enumerate(logged)]
    keys = list(dict.fromkeys(key for each in curves for key in each.table))
    panels = {key: key for key in matching_keys(metrics, keys)} or _usual_panels(keys)

    class Figure(figures.Figure):  # type: ignore[name-defined]
        def _repr_png_(self) -> bytes:  # A notebook then shows it, whether or not pyplot was ever used.
            self.savefig(buffer := io.BytesIO(), format="png")
            return buffer.getvalue()

    figure = Figure(dpi=110, layout="constrained")
    columns = 2 if len(panels) == 4 else min(3, len(panels))
    rows = math.ceil(len(panels) / columns)
    marks: dict[str, Any] = {}
    for place, (key, title) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, place, sharex=figure.axes[0] if figure.axes else None)
        axes.set_title(printable(title), loc="left", fontweight="bold", fontsize=11, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        for each in curves:
            each.draw(axes, key, is_crowded=len(curves) > _FEW)
        _label_x(axes, x, max(each.x.max() for each in curves))
        _scale_y(axes, key, curves)
        for each in curves if key == _LOSS else ():
            marks |= each.mark_trouble(axes)
    width, height = (4.2, 2.9) if len(panels) > 2 and len(curves) <= _FEW else (8.0 / columns**0.5, 5.0 / rows**0.4)
    figure.set_size_inches(width * columns, height * rows)
    _add_legend(figure, curves, marks)
    return figure


def _places(run: Run, table: Any, x: str) -> Any:
    if x == "steps":
        return table.index.to_series().rename(x)
    if x == "time":
        return run.seconds
    return table.reindex(columns=["train/tokens"])["train/tokens"].ffill().fillna(0)


def _usual_panels(keys: list[str]) -> dict[str, str]:
    scored = [key for key in keys if key.startswith("eval/") and key.count("/") == 2 and key.endswith("/loss")]
    sets = [name for key in scored if not is_test(name := key.split("/")[1])]
    panels = {_LOSS: "training loss", **{f"eval/{name}/loss": f"{name} loss" for name in sets[:4]}}
    if score := next((name for name in _SCORES if sets and f"eval/{sets[0]}/{name}" in keys), None):
        panels[f"eval/{sets[0]}/{score}"] = f"{sets[0]} {score}"
    benchmarks = [key for key in keys if key.startswith("eval/") and key.endswith("/acc")]
    return panels | {key: key.removeprefix("eval/").replace("/", " ") for key in benchmarks[:3]} | _FROM_ZERO


def _label_x(axes: Any, x: str, longest: float) -> None:
    from matplotlib.ticker import AutoLocator, MaxNLocator, MultipleLocator

    if x != "time":
        axes.set_xlabel("step" if x == "steps" else x)
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
        axes.xaxis.set_major_formatter(lambda value, _: re.sub(r"\.0+(?=\D)", "", count(value)))
        return
    unit, name = (3600, "hours") if longest > 3 * 3600 else (60, "minutes") if longest > 180 else (1, "seconds")
    first, second = AutoLocator().tick_values(0, max(longest / unit, 1e-3) * 1.5)[:2]
    axes.set_xlabel(f"{name} of training")
    axes.xaxis.set_major_locator(MultipleLocator((second - first) * unit))
    axes.xaxis.set_major_formatter(lambda value, _: f"{value / unit:g}")


def _scale_y(axes: Any, key: str, curves: list[_Curves]) -> None:
    """So that a run that has diverged, or has a far higher rate, does not flatten the others."""
    lines = [values for line in axes.lines if len(values := line.get_ydata())]
    if not lines:
        return
    peaks, troughs = [values.max() for values in lines], [values.min() for values in lines]
    usual_top = max(np.median(peaks), *troughs)  # Some of every curve stays in sight.
    room = usual_top - min(troughs)
    if usual_mode(key.removesuffix("_avg")) == "min" and 0 < room < max(peaks) - usual_top:
        axes.set_ylim(min(troughs) - 0.05 * room, usual_top + 0.1 * room)
        highest = np.nanmax([each.table[key].max() for each in curves if key in each.table])  # Lines may be averaged.
        axes.set_title(f"cut off; highest {highest:.3g}", loc="right", fontsize=8, color="dimgray")
    elif key == "train/lr" and 0 < 30 * min(peaks) < max(peaks):
        axes.set(yscale="log", ylim=(min(peaks) / 30, max(peaks) * 1.5))
    elif key != "train/lr" and 0 < 30 * min(troughs) < max(peaks):
        axes.set_yscale("log")
    elif key in _FROM_ZERO:
        axes.set_ylim(bottom=0)


def _add_legend(figure: Any, curves: list[_Curves], marks: dict[str, Any]) -> None:
    """The figure grows by the legend's size, so that no number of runs squeezes the panels."""
    labels = [textwrap.fill(printable(label), _LABEL) for label in _labels([each.run for each in curves])]
    handles, is_beside = [*figure.axes[0].lines, *marks.values()], len(curves) > _FEW
    options = {"loc": "outside right upper", "ncols": math.ceil(len(handles) / 32), "handlelength": 3}
    if not is_beside:
        fitting = int(figure.get_figwidth() * 12 / (max(map(len, labels)) + 6))
        options = {"loc": "outside upper center", "ncols": max(1, min(fitting, len(handles)))}
    legend = figure.legend(handles, [*labels, *marks], frameon=False, **options)
    for text in legend.get_texts():
        text.set_parse_math(False)
    (width, height), (more_width, more_height) = figure.get_size_inches(), legend.get_window_extent().size / figure.dpi
    if is_beside:
        figure.set_size_inches(width + more_width, max(height, more_height + 0.3))
    else:
        figure.set_size_inches(width, height + more_height)


def _labels(runs: list[Run]) -> list[str]:
    """The name of a default folder says nothing, so such a run also shows what sets it apart."""
    names, settings = distinct_names(runs), differences([RunFolder(run.path) for run in runs])
    ends = [key.rpartition(".")[2] for key in settings]
    brief = dict(zip(ends, settings.values(), strict=True))
    if len(brief) < len(settings) or {"name", "weight"} & brief.keys():
        brief = settings
    for number, name in enumerate(names):
        own = ", ".join(f"{key} {values[number]}" for key, values in brief.items() if values[number] is not None)
        if is_default_name(name) and 0 < len(own) <= 2 * _LABEL:
            names[number] = f"{name[-8:]}: {own}"
    return names
