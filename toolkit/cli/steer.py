"""Commands that watch and steer a run: `status`, `stop` and `save`."""

from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.run import Run


def declare(commands: Commands) -> None:
    parsers = {command: add_command(commands, command) for command in (status, stop, save)}
    for parser in parsers.values():
        parser.add_argument("run", metavar="RUN", help="The run's folder.")
    add = parsers[stop].add_mutually_exclusive_group().add_argument
    add("--at", type=int, metavar="STEP", help="The last step to take; it outlasts a restart.")
    add("--requeue", action="store_true", help="Leave uploads to the next launch, which must find the same disk.")


def status(run: str) -> None:
    """Say how a run is doing."""
    print(printable(Run(run).status()))


def stop(run: str, at: int | None, requeue: bool) -> None:
    """Make a run save and exit, now or after a given step."""
    if at is not None and at < 1:
        raise UsageError(f"--at must be a step number from 1, not {at}.")
    if requeue:
        _run_folder(run, live=True).request("requeue", True)
    else:
        _run_folder(run, live=at is None).request("stop", at or 0)
    print(f"The run will save and stop after {f'step {at}' if at else 'its current step'}.")


def save(run: str) -> None:
    """Make a run save a checkpoint and carry on."""
    _run_folder(run, live=True).request("save", True)
    print("The run will save after its current step.")


def _run_folder(path: str, live: bool) -> RunFolder:
    run = Run(path)
    if live and run.state != "running":
        raise UsageError(f"No run is live in {path}, so there is nothing to ask.")
    return RunFolder(path)
