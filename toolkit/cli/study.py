"""Commands that set runs side by side."""

from pathlib import Path
from typing import Any

from toolkit.cli.commands import Commands, add_command
from toolkit.console import log, printable
from toolkit.errors import UsageError, some
from toolkit.run import AXES, Run, in_order
from toolkit.side_channels import cause_of


def declare(commands: Commands) -> None:
    metric: dict[str, Any] = {"action": "append", "default": [], "dest": "metrics", "metavar": "NAME"}
    spelling = "A logged key, or its end, as in validation/loss. Give it again for more."

    add = add_command(commands, compare).add_argument
    add("runs", nargs="+", metavar="RUN", help="The runs' folders.")
    add("--metric", help=f"{spelling} Default: the training loss and every score.", **metric)
    add("--csv", metavar="FILE", help="Write the table there too, with its numbers in full.")

    add = add_command(commands, plot).add_argument
    add("runs", nargs="+", metavar="RUN", help="The runs' folders.")
    add("--metric", help=f"{spelling} Default: losses, a score, the gradient norm, the rate and the speed.", **metric)
    add("--x", choices=AXES, default="steps", help="The horizontal axis (default: steps).")
    add("-o", "--output", default="plot.png", help="Where it goes (default: plot.png).")


def compare(runs: list[str], metrics: list[str], csv: str | None) -> None:
    """Print the settings in which runs differ, with their sizes, tokens, times and scores."""
    from toolkit.cli.comparison import Comparison

    comparison = Comparison.of(_open(runs), metrics)
    if csv is not None:
        try:  # In place, since it may be a pipe or a link. Excel needs the mark to read it as UTF-8.
            Path(csv).expanduser().write_text(comparison.csv(), "utf-8-sig", errors="backslashreplace", newline="")
        except (OSError, ValueError) as error:
            raise UsageError(
                f"--csv {csv} cannot be written: {cause_of(error)}. Name a file in a folder that exists."
            ) from None
    print(comparison.text())
    if csv is not None:
        print(f"\nThe table is in {printable(csv)}")


def plot(runs: list[str], metrics: list[str], x: str, output: str) -> None:
    """Draw runs side by side, as a PNG."""
    first, *others = _open(runs)
    figure = first.plot(*others, x=x, metrics=metrics)
    try:
        figure.savefig(output)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--output {output} cannot be written: {error}. Name a .png in a folder that exists."
        ) from None
    print(f"The plot is in {printable(output)}")


def _open(paths: list[str]) -> list[Run]:
    """Each run once. What else `runs/*` brings along is left out, but a path that does not exist is a mistake."""
    runs: dict[Path, Run] = {}
    others: dict[str, UsageError] = {}
    for path in paths:
        try:
            runs.setdefault(Path(path).resolve(), Run(path))
        except UsageError as error:
            if not Path(path).exists():
                raise
            others[path] = error
    if not runs:
        raise others[paths[0]]
    if others:
        log.warning("Only runs' folders are compared. Left out: %s.", some(others))
    return in_order(list(runs.values()))
