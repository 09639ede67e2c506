"""A plain function as a metric."""

import inspect
import pkgutil
import runpy
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from toolkit import liveness
from toolkit.errors import UsageError, suggest
from toolkit.files import fingerprint

_COLUMNS = ("prediction", "reference", "input")


class Function:
    """Its parameters' names tell whether it takes a row (`prediction`) or the whole set (`predictions`)."""

    def __init__(self, name: str, function: Callable[..., Any]) -> None:
        self._function = function
        try:
            names = list(inspect.signature(function).parameters)
        except (TypeError, ValueError):
            names = []
        self._takes_a_row = "prediction" in names
        suffix = "" if self._takes_a_row else "s"
        self._parameters = {column + suffix: column for column in _COLUMNS if column + suffix in names}
        if "prediction" not in self._parameters.values():
            raise UsageError(
                f"--eval.metrics {name} takes ({', '.join(names)}). Name its parameters prediction and reference to "
                "score one row, or predictions and references to score a whole set."
            )

    @property
    def digest(self) -> str:
        """Of the file that defines it, where there is one."""
        with suppress(OSError, TypeError):
            return fingerprint(Path(inspect.getfile(self._function)).read_bytes().hex())
        return ""

    def __call__(self, columns: Mapping[str, list[Any]]) -> Any:
        arguments = {parameter: list(columns[column]) for parameter, column in self._parameters.items()}
        if not self._takes_a_row:
            return self._function(**arguments)
        results = []
        for row in zip(*arguments.values(), strict=True):
            liveness.progress()  # It may wait for a server, and so use no CPU.
            results.append(self._function(**dict(zip(arguments, row, strict=True))))
        if isinstance(results[0], Mapping):
            keys = dict.fromkeys(key for result in results for key in result)
            return {key: [_number(result[key]) for result in results] for key in keys}
        return [_number(result) for result in results]


def _number(value: Any) -> float:
    """A row without one would drop out of the mean."""
    if not hasattr(value, "__float__"):
        raise TypeError(f"it returned {value!r:.60} for a row, and not a number")
    return float(value)


def load_function(name: str) -> Function:
    """From `file.py:function` or `module:function`."""
    home, _, attribute = name.rpartition(":")
    if home.endswith(".py") and not Path(home).expanduser().is_file():
        raise UsageError(f"--eval.metrics {name}: {home} does not exist. Check the path.")
    if not home.endswith(".py") and Path(f"{home}.py").is_file():
        home += ".py"  # A recipe does not import from the current folder.
    try:
        if home.endswith(".py"):
            members = runpy.run_path(str(Path(home).expanduser()), run_name=Path(home).stem)
        else:
            members = vars(pkgutil.resolve_name(home))
    except Exception as error:  # Whatever someone's code raises.
        raise UsageError(f"--eval.metrics {name} does not load: {error!r:.200}. Check {home}.") from None
    functions = [key for key, member in members.items() if callable(member) and not key.startswith("__")]
    if attribute not in functions:
        raise UsageError(f"--eval.metrics {name}: {home} has no such function. {suggest(attribute, functions)}")
    return Function(name, members[attribute])
