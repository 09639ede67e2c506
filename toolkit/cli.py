"""The `toolkit` command. Whatever is slow to import is imported by the subcommand that needs it."""

import argparse
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from toolkit.checkpoint.store import MANIFEST, damage
from toolkit.console import plural, printable
from toolkit.errors import TrainingError, UsageError
from toolkit.experiment.folder import RunFolder
from toolkit.run import Run
from toolkit.starter import write_starter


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


def status(run: str) -> None:
    """Say how a run is doing."""
    print(printable(Run(run).status()))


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


def generate(
    model: str, prompt: str, tokens: int, temperature: float, seed: int, raw: bool, trust_remote_code: bool
) -> None:
    """Let a model continue a text, or answer it."""
    if tokens < 1 or not temperature >= 0:
        raise UsageError("--tokens must be at least 1, and --temperature at least 0.")
    from toolkit import seeds
    from toolkit.models.generator import generate_text, load_generator

    name = str(RunFolder(model).model) if RunFolder(model).model.is_dir() else model
    loaded, tokenizer = load_generator(name, trust_remote_code)
    seeds.reseed(seed, loaded.device)
    print(printable(generate_text(loaded, tokenizer, prompt, tokens, temperature, chat=not raw)))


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


def export(checkpoint: str, folder: str, dtype: str, trust_remote_code: bool) -> None:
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
    from toolkit.distributed.precision import DTYPES
    from toolkit.models.export import export_checkpoint

    export_checkpoint(source, destination, dtype=DTYPES[dtype], trusted=trust_remote_code)
    print(f"The model is in {printable(folder)}")


def _run_folder(path: str, live: bool) -> RunFolder:
    run = Run(path)
    if live and run.state != "running":
        raise UsageError(f"No run is live in {path}, so there is nothing to ask.")
    return RunFolder(path)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="toolkit", description="Set up a folder to train in, steer runs, and use what they leave."
    )
    parsers: dict[object, argparse.ArgumentParser] = {}
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (init, plan, status, plot, stop, save, export, generate):
        parsers[command] = commands.add_parser(command.__name__, help=command.__doc__, description=command.__doc__)
        parsers[command].set_defaults(command=command)
    for command in (status, stop, save):
        parsers[command].add_argument("run", metavar="RUN", help="The run's folder.")
    parsers[init].add_argument("folder", metavar="DIR", help="Where to work; it is made if need be.")
    parsers[plan].allow_abbrev = False
    add = parsers[plan].add_argument
    add("recipe", metavar="RECIPE", help="Such as recipes/finetune.py. Its own flags follow it, --config too.")
    add("--gpus", type=int, metavar="N", help="Over all nodes (default: 1).")
    add("--gpu_memory", type=gigabytes, metavar="GB", help="Of each GPU, such as 80.")
    add("--gpus_per_node", type=int, default=8, metavar="N", help="(default: 8)")
    add("--cpus", type=int, metavar="N", help="In place of GPUs: this many processes on this machine's CPU.")
    add = parsers[stop].add_mutually_exclusive_group().add_argument
    add("--at", type=int, metavar="STEP", help="The last step to take; it outlasts a restart.")
    add("--requeue", action="store_true", help="Leave uploads to the next launch, which must find the same disk.")
    parsers[export].add_argument("checkpoint", metavar="CHECKPOINT", help="Such as RUN/checkpoints/step-00000100.")
    parsers[export].add_argument("folder", metavar="DIR", help="A new or empty folder.")
    add, types = parsers[export].add_argument, ("fp32", "bf16", "fp16")
    add("--export.dtype", dest="dtype", choices=types, default="fp32", help="The weights' type (default: fp32).")
    add("--trust_remote_code", action="store_true", help="Run the Python code that came with the model.")
    parsers[plot].add_argument("runs", nargs="+", metavar="RUN", help="The runs' folders.")
    parsers[plot].add_argument("-o", "--output", default="plot.png", help="Where it goes (default: plot.png).")
    add = parsers[generate].add_argument
    add("model", metavar="MODEL", help="A model's folder or Hub name, or a finished run's folder.")
    add("--prompt", default="The", help="The text to start from (default: The).")
    add("--tokens", type=int, default=200, help="Tokens to generate at most (default: 200).")
    add("--temperature", type=float, default=0.8, help="0 always takes the likeliest token (default: 0.8).")
    add("--seed", type=int, default=0, help="Another seed gives another text (default: 0).")
    add("--raw", action="store_true", help="Continue the prompt as it is, without the model's chat template.")
    add("--trust_remote_code", action="store_true", help="Let the Python code that comes with the model run.")

    known, flags = parser.parse_known_args(argv)
    arguments = vars(known if known.command is plan else parser.parse_args(argv))  # The latter refuses unknown flags.
    if known.command is plan:
        arguments["flags"] = flags
    try:
        arguments.pop("command")(**arguments)
    except (UsageError, TrainingError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
