"""The two errors that a recipe reports as a message, without a traceback."""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType
from typing import TypeVar

from toolkit.urls import scrubbed

T = TypeVar("T")


class _Message(Exception):
    def __str__(self) -> str:
        return scrubbed(super().__str__())


class UsageError(_Message, ValueError):
    """A mistake in settings or input. The message says what, where and the fix. Recipes exit with status 2."""


class TrainingError(_Message, RuntimeError):
    """The run cannot go on, for a known reason that the message gives. Recipes exit with status 1."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency."""
    try:
        return import_module(module)
    except ImportError:
        raise UsageError(
            f"{purpose} needs {module.partition('.')[0]}. Run: pip install 'accelerate-toolkit[{extra}]'"
        ) from None


def suggest(name: str, known: Iterable[str], prefix: str = "") -> str:
    """A sentence that offers the nearest known name, or all of them when none is near."""
    spellings = {option.lower(): option for option in known}
    if nearest := get_close_matches(name.lower(), spellings, n=1):
        return f"Did you mean {prefix}{spellings[nearest[0]]}?"
    if len(spellings) > 24:
        return "Nothing has a similar name."
    return f"Choose from: {', '.join(prefix + option for option in spellings.values()) or '(none)'}."


def some(names: Iterable[object], most: int = 4) -> str:
    """The first few of a list of names, and how many follow."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:most])
    return f"{shown} and {len(texts) - most:,} more" if len(texts) > most else shown


def checked_objects(argument: str, given: Iterable[T], kind: type[T], how: str) -> list[T]:
    """An argument that lists objects of a `kind`. `how` completes "a subclass of it"."""
    name = kind.__name__
    if isinstance(given, kind) or not isinstance(given, Iterable) or isinstance(given, str | Mapping):
        raise UsageError(f"{argument}= takes a list of {name} objects, and got a {type(given).__name__}.")
    objects = list(given)
    for each in objects:
        if isinstance(each, type) and issubclass(each, kind):
            raise UsageError(f"{argument}= got the class {each.__name__}. Pass an object of it: {each.__name__}().")
        if not isinstance(each, kind):
            raise UsageError(
                f"{argument}= takes {name} objects, and got a {type(each).__name__}. Write a subclass of {name} {how}."
            )
    return objects
