"""Readers of JSON Lines and JSON."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

from toolkit.data.config import ReadConfig
from toolkit.data.readers import plain_text
from toolkit.data.readers.json_values import DECODER, Repeating, error_place, flaw, invalid, may_be_cut, stands_twice
from toolkit.data.readers.plain_text import plain_column
from toolkit.data.readers.records import BOM, RECORD_LIMIT, Omissions, Record, Schema, fold, lines, too_large
from toolkit.errors import UsageError

_SPACE = re.compile(rf"[\s{BOM}]*")  # Files that were joined have a BOM at each seam.
_RECORD_LISTS = {"data", "dataset", "rows", "records", "items", "examples", "instances", "samples", "documents"}


def _after_space(text: str, at: int) -> int:
    return _SPACE.match(text, at).end()  # type: ignore[union-attr]


def read_json_lines(
    file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions
) -> Iterator[Record]:
    picker = _Picker(schema, omitted)
    for number, line in lines(file, name):
        if line.isspace():
            continue
        where = f"{name}, line {number}"
        try:
            values = _values_in(line)
        except (ValueError, RecursionError) as error:
            spreads = line.strip() in ("[", "{")
            hint = " A file that spreads its records over lines must be named .json." if spreads else ""
            omitted.broken(where, f"{invalid(error)}.{hint}")
        else:
            for value in values:
                yield from picker.pick(value, where)


def _values_in(line: str) -> list[Any]:
    """One, or none in a blank line; or more, where a file without a last line end was joined to one with a BOM."""
    values, at = [], _after_space(line, 0)
    while at < len(line):
        value, end = DECODER.raw_decode(line, at)
        values.append(value)
        at = _after_space(line, end)
        if at < len(line) and BOM not in line[end:at]:
            raise ValueError("more follows the first value")
    return values


def read_json(file: TextIO, name: str, schema: Schema, config: ReadConfig, omitted: Omissions) -> Iterator[Record]:
    """An array's entries, values that follow each other, or the entries of the list that one object wraps."""
    scanner, picker = _Scanner(file, name), _Picker(schema, omitted)
    if scanner.peek() == "{" and _is_wrapper(scanner, schema):
        yield from _unwrapped(scanner, picker)
        return
    while mark := scanner.peek():
        if mark == ",":
            scanner.expect(",")
            continue
        values = scanner.entries() if mark == "[" else [scanner.value()]
        for value, where in values:
            yield from picker.pick(value, where)


class _TooLarge(UsageError):
    pass


class _Scanner:
    """Reads a JSON file piece by piece, holding little more than one value."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1

    @property
    def where(self) -> str:
        return f"{self.name}, line {self.line}"

    def _advance(self, to: int) -> None:
        self.line, self.at = self.line + self.text.count("\n", self.at, to), to

    def _read_more(self) -> bool:
        more = self.file.read(max(plain_text.BLOCK, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def peek(self) -> str:
        """The next character that is no space; empty at the file's end."""
        while True:
            self._advance(_after_space(self.text, self.at))
            if self.at < len(self.text) or not self._read_more():
                return self.text[self.at : self.at + 1]

    def expect(self, mark: str) -> None:
        if self.peek() != mark:
            raise self._invalid(self.where, f"not valid JSON (Expecting {mark!r})")
        self.at += 1

    def look(self) -> tuple[Any, int]:
        """The next value and its end, without passing it. Unless the file ends there, more than space follows it."""
        self.peek()
        while True:
            try:
                value, end = DECODER.raw_decode(self.text, self.at)
            except (ValueError, RecursionError) as error:
                line = self.line + self.text.count("\n", self.at, error_place(error, self.at))
                where, problem = f"{self.name}, line {line}", invalid(error)
                may_go_on = may_be_cut(error, self.text, self.at)
                if may_go_on and len(self.text) - self.at > RECORD_LIMIT:
                    raise _TooLarge(str(too_large(self.where))) from None
                if not (may_go_on and self._read_more()):
                    raise self._invalid(where, problem) from None
                continue
            if end - self.at > RECORD_LIMIT:
                raise _TooLarge(str(too_large(self.where)))
            is_cut = not isinstance(value, str | list | dict) and end > len(self.text) - 4  # As 1.5e is of 1.5e-3.
            is_last = _after_space(self.text, end) == len(self.text) and len(self.text) - end < RECORD_LIMIT
            if not ((is_cut or is_last) and self._read_more()):
                return value, end

    def value(self) -> tuple[Any, str]:
        value, end = self.look()
        where = self.where
        self._advance(end)
        return value, where

    def entries(self) -> Iterator[tuple[Any, str]]:
        self.expect("[")
        while (mark := self.peek()) != "]":
            if mark == ",":
                self.expect(",")
            else:
                yield self.value()
        self.expect("]")

    def members(self) -> Iterator[str]:
        """An object's keys. After each, the caller reads its value."""
        self.expect("{")
        while (mark := self.peek()) != "}":
            if mark == ",":
                self.expect(",")
                continue
            key = str(self.value()[0])
            self.expect(":")
            yield key
        self.expect("}")

    def _invalid(self, where: str, problem: str) -> UsageError:
        return UsageError(f"{where}: {problem}. Fix it; only in JSON Lines (.jsonl) can a broken record be skipped.")


def _is_wrapper(scanner: _Scanner, schema: Schema) -> bool:
    """Whether the first object is no record itself: it is too large for one, or it is alone and lacks the fields."""
    try:
        value, end = scanner.look()
    except _TooLarge:
        return True
    has_objects = any(isinstance(each, list) and each and isinstance(each[0], dict) for each in value.values())
    return has_objects and not schema.choice(value) and _after_space(scanner.text, end) == len(scanner.text)


def _unwrapped(scanner: _Scanner, picker: "_Picker") -> Iterator[Record]:
    """The records in `{"data": [...]}`. Beside other fields, the list must have a name that says what it is."""
    schema, start = picker.schema, scanner.where
    keys: list[str] = []
    taken, lacking = None, ""
    for key in scanner.members():
        keys.append(key)
        if schema.choice([key]):  # It is a record after all.
            raise too_large(start)
        if scanner.peek() != "[":
            scanner.value()
            continue
        entries = scanner.entries()
        first, where = next(entries, (None, ""))
        if isinstance(first, dict) and schema.choice(first):
            if taken is not None:
                raise UsageError(
                    f"{scanner.name} holds lists of records under both {taken!r} and {key!r}. "
                    "Save each as a file of its own."
                )
            taken = key
            for value, place in chain([(first, where)], entries):
                yield from picker.pick(value, place)
        elif isinstance(first, dict) and fold(key) in _RECORD_LISTS:
            lacking = f"{where}: {schema.lacking(first)}"
        for _ in entries:
            pass
    if taken is None:
        raise UsageError(lacking or f"{start}: {schema.lacking(keys)}")
    if len(keys) > 1 and fold(taken) not in _RECORD_LISTS:
        raise UsageError(f'{start}: {schema.lacking(keys)} If {taken!r} holds the records, rename it "data".')
    if scanner.peek():
        raise too_large(start)
    picker.omitted.leave_unread(keys, [taken])


class _Picker:
    """Takes the wanted fields from JSON values."""

    def __init__(self, schema: Schema, omitted: Omissions) -> None:
        self.schema, self.omitted = schema, omitted
        self.keys: set[str] | None = None
        self.match: dict[str, Any] | None = None

    def pick(self, value: Any, where: str) -> Iterator[Record]:
        if isinstance(value, str):
            yield Record({plain_column(self.schema, where): value}, where)
            return
        if not isinstance(value, dict):
            kind = "list" if isinstance(value, list) else "value"
            hint = " A file that is one array of records must be named .json." if kind == "list" else ""
            self.omitted.broken(where, f"a bare JSON {kind} where an object with named fields should be.{hint}")
            return
        if value.keys() != self.keys:
            self.keys, self.match = set(value), self.schema.match(value)
            if self.match:
                self.omitted.leave_unread(value, self.match.values())
        if self.match is None:
            self.omitted.broken(where, self.schema.lacking(value))
        elif problem := _problem(value, self.match):
            self.omitted.broken(where, f"{problem}.")
        else:
            yield Record({wanted: value[key] for wanted, key in self.match.items()}, where)


def _problem(record: dict[str, Any], match: dict[str, Any]) -> str:
    for key in match.values():
        if isinstance(record, Repeating) and key in record.repeated:
            return stands_twice(key)
        if not isinstance(record[key], str) and (problem := flaw(record[key])):
            return problem
    return ""
