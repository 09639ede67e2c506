"""Commands for before a run: `init` and `plan`."""

import shlex
from pathlib import Path

from toolkit.cli.commands import Commands, add_command
from toolkit.console import plural, printable
from toolkit.errors import UsageError
from toolkit.starter import write_starter


def declare(commands: Commands) -> None:
    add_command(commands, init).add_argument("folder", metavar="DIR", help="Where to work; it is made if need be.")

    parser = add_command(commands, plan)
    parser.allow_abbrev = False
    parser.set_defaults(flags=[])  # It receives the flags that are not declared here.
    add = parser.add_argument
    add("recipe", metavar="RECIPE", help="Such as recipes/finetune.py. Its own flags follow it, --config too.")
    add("--gpus", type=int, metavar="N", help="Over all nodes (default: 1).")
    add("--gpu_memory", type=gigabytes, metavar="GB", help="Of each GPU, such as 80.")
    add("--gpus_per_node", type=int, default=8, metavar="N", help="In each node (default: 8).")
    add("--cpus", type=int, metavar="N", help="In place of GPUs: this many processes on this machine's CPU.")


def init(folder: str) -> None:
    """Write the recipes, their presets and the accelerate configs into a folder, overwriting nothing."""
    destination = Path(folder).expanduser()
    written, kept = write_starter(destination)
    for path in kept:
        print(f"Kept {printable(str(path))}, which differs from this version's.")
    print(f"Wrote {plural(written, 'file')}. Next:")
    print(f"  cd {printable(shlex.quote(str(destination)))} && accelerate launch recipes/pretrain.py")


def gigabytes(text: str) -> float:
    return float(text.upper().removesuffix("B").removesuffix("G"))


def plan(
    recipe: str, flags: list[str], gpus: int | None, gpu_memory: float | None, gpus_per_node: int, cpus: int | None
) -> None:
    """Say how much memory a recipe needs with its flags, and which layouts fit. It loads no weights and no data."""
    if (cpus is None) == (gpu_memory is None) or (cpus is not None and gpus is not None):
        raise UsageError("Give the GPUs, as in --gpus 8 --gpu_memory 80; or --cpus N, for N processes on this CPU.")
    for flag, value in {"gpus": gpus, "gpu_memory": gpu_memory, "gpus_per_node": gpus_per_node, "cpus": cpus}.items():
        if value is not None and not 0 < value <= 10**6:
            raise UsageError(f"--{flag} must be above 0 and at most a million, not {value}.")
    if gpus and gpus > gpus_per_node and gpus % gpus_per_node:
        raise UsageError(f"--gpus {gpus} do not fill nodes of {gpus_per_node}. Give a multiple, or --gpus_per_node.")
    from toolkit.planning.plan import Devices
    from toolkit.planning.report import report

    devices = Devices(gpus or 1, gpu_memory * 1e9, gpus_per_node) if gpu_memory else Devices.of_this_cpu(cpus or 1)
    for line in report(Path(recipe).expanduser(), flags, devices):
        print(printable(line))
