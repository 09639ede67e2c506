"""What each group of commands uses to declare itself."""

import argparse
from collections.abc import Callable
from typing import TypeAlias

Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"


def add_command(commands: Commands, function: Callable[..., None]) -> argparse.ArgumentParser:
    """Make a function a subcommand, with its docstring as help. It is called with the arguments, by name."""
    parser = commands.add_parser(function.__name__, help=function.__doc__, description=function.__doc__)
    parser.set_defaults(command=function)
    return parser
