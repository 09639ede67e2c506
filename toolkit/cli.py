"""The `toolkit` command. Whatever is slow to import is imported by the subcommand that needs it."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.checkpoint.store import MANIFEST, damage
from toolkit.console import printable
from toolkit.core.folder import RunFolder
from toolkit.errors import TrainingError, UsageError


def stop(run: str, at: int | None) -> None:
    """Make a run save and exit, now or after a given step."""
    if at is not None and at < 1:
        raise UsageError(f"--at must be a step number from 1, not {at}.")
    _run_folder(run, live=at is None).write("stop", at or 0)
    print(f"The run will save and stop after {f'step {at}' if at else 'its current step'}.")


def save(run: str) -> None:
    """Make a run save a checkpoint and carry on."""
    _run_folder(run, live=True).write("save", True)
    print("The run will save after its current step.")


def export(checkpoint: str, folder: str) -> None:
    """Make a plain model folder from any checkpoint."""
    source, destination = Path(checkpoint), Path(folder).resolve()
    if not (source / MANIFEST).exists():
        inside = RunFolder(source).store.folders()
        hint = inside[-1] if inside else "RUN/checkpoints/step-00000100"
        raise UsageError(f"{source} is not a checkpoint: it has no {MANIFEST}. Give one step's folder, such as {hint}.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UsageError(f"{folder} already holds something, which is left as it is. Name a new folder.")
    if problem := damage(source):
        raise UsageError(f"{source} is damaged: {problem}. Choose another checkpoint.")
    from toolkit.models.export import export_checkpoint

    export_checkpoint(source, destination)
    print(f"The model is in {printable(folder)}")


def _run_folder(path: str, live: bool) -> RunFolder:
    folder = RunFolder(path)
    if not folder.private.is_dir():
        raise UsageError(f"{path} is not a run's folder. Give the run's --output_dir, which its summary shows.")
    if live and not folder.is_live():
        raise UsageError(f"No run is live in {path}, so there is nothing to ask.")
    return folder


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="toolkit", description="Steer runs, and use what they leave.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers = {}
    for command in (stop, save, export):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parsers[command].set_defaults(command=command)
    for command in (stop, save):
        parsers[command].add_argument("run", metavar="RUN", help="The run's folder.")
    parsers[stop].add_argument("--at", type=int, metavar="STEP", help="The last step to take; it outlasts a restart.")
    parsers[export].add_argument("checkpoint", metavar="CHECKPOINT", help="Such as RUN/checkpoints/step-00000100.")
    parsers[export].add_argument("folder", metavar="DIR", help="A new or empty folder.")

    arguments = vars(parser.parse_args(argv))
    try:
        arguments.pop("command")(**arguments)
    except (UsageError, TrainingError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
