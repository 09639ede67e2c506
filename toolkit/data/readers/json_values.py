"""JSON as it was written: numbers keep their spelling, and no value hides another or nests without bound."""

import json
from typing import Any

from toolkit.data.readers.records import NESTING_LIMIT

TOO_DEEP = f"lists or objects nested more than {NESTING_LIMIT} deep"


class _Number(float):
    """A number that remembers its spelling: in a text field, 1.50 must not become 1.5."""

    __slots__ = ("spelling",)

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


class Repeating(dict[str, Any]):
    """An object in which keys stand twice, with different values. It holds the last of each."""

    repeated: list[str]


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs) and (repeated := [key for key, value in pairs if found[key] != value]):
        found = Repeating(found)
        found.repeated = repeated
    return found


# Raw tabs inside strings are common, and harmless. NaN is how pandas writes a missing value.
DECODER = json.JSONDecoder(parse_float=_Number, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False)


def parse_json(text: str) -> Any:
    """Raises a ValueError that says what is wrong with it."""
    try:
        value = DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(invalid(error)) from None
    if problem := flaw(value):
        raise ValueError(problem)
    return value


def invalid(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        near = error.doc[error.pos : error.pos + 20].partition("\n")[0]
        return f"not valid JSON ({error.msg.removesuffix(' at')} at {repr(near) if near else 'the end'})"
    return TOO_DEEP if isinstance(error, RecursionError) else f"not valid JSON ({error})"


def error_place(error: Exception, otherwise: int) -> int:
    return error.pos if isinstance(error, json.JSONDecodeError) else otherwise


def may_be_cut(error: Exception, text: str, start: int = 0) -> bool:
    """Whether decoding may have failed only because the text ends too soon."""
    return str(error).startswith("Unterminated string") or error_place(error, start) > len(text) - 16


def flaw(value: object) -> str:
    """Why a field's value cannot be used, if so. It goes level by level, so that nothing recurses."""
    level = [value] if isinstance(value, list | dict) else []
    for _ in range(NESTING_LIMIT):
        if not level:
            break
        inner = []
        for each in level:
            if isinstance(each, Repeating):
                return stands_twice(each.repeated[0])
            items = each.values() if isinstance(each, dict) else each
            inner += [item for item in items if isinstance(item, (list, dict))]
        level = inner
    return TOO_DEEP if level else ""


def stands_twice(key: str) -> str:
    return f"{json.dumps(key[:40])} stands twice in one object, so one of its values would be lost"
