"""A digest of a tokenizer that is written in Python, for the token cache: its data and its code."""

import pickle
import re
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from contextlib import suppress
from hashlib import sha256
from logging import Logger
from types import CodeType, FunctionType, ModuleType
from typing import Any

from toolkit.files import fingerprint

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PASSING = re.compile(r"cache$|warnings$|name_or_path|_toolkit_info|^_abc_impl|^__(doc|firstlineno|slotnames)__$")
"""Attributes that change as it is used or moved, while its ids do not."""


def state_digest(tokenizer: object) -> str:
    """It is the same in every process, as a pickle's is not, and follows functions into what they refer to."""
    return fingerprint(_plain(tokenizer, {}))


def _plain(value: Any, met: dict[int, tuple[int, object]]) -> Any:
    """`met` numbers what has been gone through, and keeps it alive so that its id stays its own."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return value.hex()
    if isinstance(value, Logger):  # It leads to every other logger.
        return None
    if isinstance(value, tuple):
        return [_plain(each, met) for each in value]
    if isinstance(value, set | frozenset):
        return sorted(str(_plain(each, met)) for each in value)
    if isinstance(value, ModuleType | FunctionType | type) and (release := _release(value)):
        return [value.__name__, release]
    if id(value) in met:
        return {"as": met[id(value)][0]}
    met[id(value)] = len(met), value
    return [_plain(each, met) for each in _parts(value)]


def _release(value: ModuleType | FunctionType | type) -> str | None:
    """Installed code is known by its version."""
    name = value.__name__ if isinstance(value, ModuleType) else value.__module__ or ""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    if package in (*sys.stdlib_module_names, "toolkit") or file.startswith(_LIBRARIES) or "site-packages" in file:
        return f"{name} {getattr(sys.modules.get(package), '__version__', '')}"
    return None


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, list | Mapping):
        return value if isinstance(value, list) else value.items()
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names]
    if isinstance(value, FunctionType):
        used = {name: value.__globals__[name] for name in sorted(_names(value.__code__)) if name in value.__globals__}
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, used]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(value, "__func__") or hasattr(value, "__wrapped__"):
        return [getattr(value, name, None) for name in ("__func__", "__wrapped__", "__self__")]
    if isinstance(value, ModuleType):
        return [(name, each) for name, each in vars(value).items() if not name.startswith("__")]
    if isinstance(value, type):
        return [value.__bases__, _lasting(vars(value))]
    return [type(value), _state(value)]


def _lasting(attributes: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in attributes.items() if not _PASSING.search(str(name))}


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(each) for each in code.co_consts if isinstance(each, CodeType)))


def _state(value: object) -> object:
    """Its attributes; or its pickle, if it keeps its data outside Python, as an array does."""
    with suppress(Exception):  # A lock or an open file cannot be pickled, and decides no id.
        state = value.__getstate__() if hasattr(value, "__dict__") else None
        if isinstance(state, dict):
            return _lasting(state)
        return sha256(pickle.dumps(value)).hexdigest()
    return _lasting(getattr(value, "__dict__", {}))
