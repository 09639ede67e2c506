"""The `export` command."""

from pathlib import Path

from toolkit.checkpoint.store import damage, named_checkpoint
from toolkit.cli.commands import Commands, add_command
from toolkit.console import printable
from toolkit.errors import UsageError


def declare(commands: Commands) -> None:
    add = add_command(commands, export).add_argument
    add("checkpoint", metavar="CHECKPOINT", help="Such as RUN/checkpoints/step-00000100.")
    add("folder", metavar="DIR", help="A new or empty folder.")
    types = ("fp32", "bf16", "fp16")
    add("--export.dtype", dest="dtype", choices=types, default="fp32", help="The weights' type (default: fp32).")
    add("--trust_remote_code", action="store_true", help="Run the Python code that came with the model.")


def export(checkpoint: str, folder: str, dtype: str, trust_remote_code: bool) -> None:
    """Make a plain model folder from any checkpoint."""
    source, destination = named_checkpoint(checkpoint), Path(folder).expanduser().resolve()
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise UsageError(f"{folder} already holds something, which is left as it is. Name a new folder.")
    if problem := damage(source):
        raise UsageError(f"{source} is damaged: {problem}. Choose another checkpoint.")
    from toolkit.distributed.precision import DTYPES
    from toolkit.models.export import export_checkpoint

    export_checkpoint(source, destination, dtype=DTYPES[dtype], trusted=trust_remote_code)
    print(f"The model is in {printable(folder)}")
