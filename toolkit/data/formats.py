"""Readers of text, JSON Lines and JSON."""

import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any, TextIO

from toolkit.data.config import ReadConfig
from toolkit.data.records import RECORD_LIMIT, Omissions, Record, Schema, lines, too_large
from toolkit.errors import UsageError

BLOCK = 2**18


class _Number(float):
    """A number that remembers its spelling: in a text field, 1.50 must not become 1.5."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling

    def __str__(self) -> str:
        return self.spelling


# Raw tabs inside strings are common, and harmless. NaN is how pandas writes a missing value.
_JSON = json.JSONDecoder(parse_float=_Number, parse_constant=lambda _: None, strict=False)
_SPACE = re.compile(r"\s*")


def read_text(file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
    """A whole file is one document, which comes as an iterator of blocks."""
    column = _plain_column(schema, name)
    if config.documents == "file":
        yield Record({column: iter(lambda: file.read(BLOCK), "")}, name)
    elif config.documents == "line":
        for number, line in lines(file, name):
            yield Record({column: line.removesuffix("\n")}, f"{name}, line {number}")
    else:
        for blank, group in groupby(lines(file, name), lambda numbered: numbered[1].isspace()):
            parts, size = [], 0
            for number, line in () if blank else group:
                parts.append(line)
                if (size := size + len(line)) > RECORD_LIMIT:
                    raise too_large(f"{name}, line {number}")
            if parts:
                yield Record({column: "".join(parts).removesuffix("\n")}, f"{name}, line {number - len(parts) + 1}")


def read_json_lines(
    file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions
) -> Iterator[Record]:
    picker = _Picker(schema, omitted)
    for number, line in lines(file, name):
        if not line.isspace():
            try:
                value = _JSON.decode(line)
            except (ValueError, RecursionError) as error:
                hint = " A file that spreads its records over lines must be named .json." * (line.strip() in "[{")
                omitted.broken(f"{name}, line {number}", f"not valid JSON ({getattr(error, 'msg', error)}).{hint}")
            else:
                yield from picker.pick(value, f"{name}, line {number}")


def read_json(file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
    """An array's entries, or values that follow each other, read one at a time."""
    picker, text, at, line, depth = _Picker(schema, omitted), "", 0, 1, 0
    while True:
        start = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        mark, problem = text[at : at + 1], ""
        if (mark == "[" and not depth) or (mark == "]" and depth) or mark == ",":
            depth, at = depth + (mark == "[") - (mark == "]"), at + 1
            continue
        try:
            value, end = _JSON.raw_decode(text, at)
        except (ValueError, RecursionError) as error:
            end = len(text)
            at_line = line + text.count("\n", at, getattr(error, "pos", at))
            problem = f"{name}, line {at_line}: not valid JSON ({getattr(error, 'msg', error)})."
        if end == len(text):  # The value may go on in the part not yet read.
            if end - at > RECORD_LIMIT:
                raise UsageError(f"{problem} Mend it. Or else: {too_large(f'line {line}')}")
            if more := file.read(max(BLOCK, end - at)):
                text, at = text[at:] + more, 0
                continue
            if not mark and not depth:
                return
            if problem:
                raise UsageError(f"{problem} Mend it; only in JSON Lines (.jsonl) can a broken record be skipped.")
        yield from picker.pick(value, f"{name}, line {line}")
        line, at = line + text.count("\n", at, end), end


class _Picker:
    """Takes the wanted fields from JSON values."""

    def __init__(self, schema: Schema, omitted: Omissions) -> None:
        self.schema, self.omitted = schema, omitted
        self.keys: Any = None
        self.match: dict[str, Any] | None = None

    def pick(self, value: Any, where: str) -> Iterator[Record]:
        if isinstance(value, str):
            yield Record({_plain_column(self.schema, where): value}, where)
            return
        if not isinstance(value, dict):
            self.omitted.broken(where, f"a JSON {type(value).__name__} where an object with named fields should be.")
            return
        if value.keys() != self.keys:
            self.keys, self.match = set(value), self.schema.match(value)
        if self.match is None:
            self.omitted.broken(where, self.schema.lacking(value))
        else:
            yield Record({wanted: value[key] for wanted, key in self.match.items()}, where)


def _plain_column(schema: Schema, where: str) -> str:
    if not schema.plain_text:
        wanted = ", ".join(schema.choices[0])
        raise UsageError(f"{where} is plain text, and this recipe needs named fields ({wanted}). Use JSON or a table.")
    return schema.plain_text
