"""The `export` command."""

from pathlib import Path

from toolkit.checkpoint.store import MANIFEST, damage
from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError
from toolkit.experiment.folder import RunFolder


def declare(commands: Commands) -> None:
    add = add_command(commands, export).add_argument
    add("checkpoint", metavar="CHECKPOINT", help="Such as RUN/checkpoints/step-00000100.")
    add("folder", metavar="DIR", help="A new or empty folder.")
    types = ("fp32", "bf16", "fp16")
    add("--export.dtype", dest="dtype", choices=types, default="fp32", help="The weights' type (default: fp32).")
    add("--trust_remote_code", action="store_true", help="Run the Python code that came with the model.")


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
