"""Commands that set runs side by side."""

from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError
from toolkit.run import Run


def declare(commands: Commands) -> None:
    add = add_command(commands, plot).add_argument
    add("runs", nargs="+", metavar="RUN", help="The runs' folders.")
    add("-o", "--output", default="plot.png", help="Where it goes (default: plot.png).")


def plot(runs: list[str], output: str) -> None:
    """Draw runs side by side, as a PNG."""
    first, *others = map(Run, runs)
    figure = first.plot(*others)
    try:
        figure.savefig(output)
    except (OSError, ValueError) as error:
        raise UsageError(
            f"--output {output} cannot be written: {error}. Name a .png in a folder that exists."
        ) from None
    print(f"The plot is in {printable(output)}")
