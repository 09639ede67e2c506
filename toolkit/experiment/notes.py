"""The form of the notes in a run's .toolkit/ folder: JSON, with a checksum."""

import json
from collections.abc import Callable
from typing import Any

from toolkit.files import fingerprint

NAMES = ("record", "decisions", "meaning", "parameters", "status", "owner", "rollbacks", "micro", "scored", "exported")


def encode(value: Any) -> str:
    return json.dumps({"checksum": _checksum(value), "value": value})


def decode(name: str, content: bytes) -> Any:
    """Raises ValueError for a damaged note."""
    try:
        stored = json.loads(content)
    except RecursionError:
        raise ValueError(name) from None
    if isinstance(stored, dict) and stored.keys() & {"checksum", "value"}:
        if "value" in stored and stored.get("checksum") == _checksum(stored["value"]):
            return stored["value"]
    elif name in _WITHOUT_CHECKSUM and _WITHOUT_CHECKSUM[name](stored):
        return stored
    raise ValueError(name)


def _checksum(value: Any) -> str:
    return fingerprint(json.dumps(value))


def _has(stored: Any, **kinds: Any) -> bool:
    return isinstance(stored, dict) and all(isinstance(stored.get(key), kind) for key, kind in kinds.items())


def _is_status(stored: Any) -> bool:
    is_whole = _has(stored, step=int, last_step=int | None, step_seconds=float | None, error=str | None)
    return is_whole and stored.get("state") in ("running", "stopped", "finished", "failed")


def _is_rollback(stored: Any) -> bool:
    return _has(stored, at=int, to=int, first=int, spikes=bool, shift=bool)


def _is_export(stored: Any) -> bool:
    return isinstance(stored, list) and [type(part) for part in stored] in ([int, int, str], [int, int, type(None)])


# The notes that may come without one, and the shape that each must then have. A request to a run is always plain.
_WITHOUT_CHECKSUM: dict[str, Callable[[Any], bool]] = {
    "stop": lambda stored: type(stored) is int,
    "save": lambda stored: stored is True,
    "owner": lambda stored: isinstance(stored, str),
    "status": _is_status,
    "rollbacks": lambda stored: isinstance(stored, list) and all(map(_is_rollback, stored)),
    "micro": lambda stored: (
        isinstance(stored, dict) and all(type(size) is int and size > 0 for size in stored.values())
    ),
    "exported": _is_export,
}
