"""The `toolkit` command. Whatever is slow to import is imported by the subcommand that needs it."""

import argparse
import sys
from collections.abc import Sequence

from toolkit.cli import exports, inference, start, steer, study
from toolkit.console import printable
from toolkit.errors import TrainingError, UsageError


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="toolkit", description="Set up a folder to train in, steer runs, and use what they leave."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for group in (start, steer, study, exports, inference):
        group.declare(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser()
    known, flags = parser.parse_known_args(argv)
    if "flags" in known:
        known.flags = flags
    else:
        known = parser.parse_args(argv)  # This refuses unknown flags.
    arguments = vars(known)
    try:
        arguments.pop("command")(**arguments)
    except (UsageError, TrainingError) as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
