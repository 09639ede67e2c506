"""YAML 1.2, read as it was typed. The setting that a value is for decides what the value is."""

import re
from collections.abc import Iterator
from io import StringIO
from typing import Any, NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml import events as yaml_events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.representer import SafeRepresenter

MAX_BYTES = 4 * 2**20
MAX_VALUES = 100_000
MAX_DEPTH = 32

_NOT_TEXT = "it is not UTF-8 text, or has a control character"
_NULLS = ("", "~", "null", "Null", "NULL")
_SWITCHES = ("yes", "no", "on", "off")
_STANDARD = "tag:yaml.org,2002:"
_TAGS = (None, "!", *(_STANDARD + tag for tag in ("str", "int", "float", "bool", "null", "seq", "map")))
_WHOLE = re.compile(r"[-+]?([0-9]+|[0-9]{1,3}(_[0-9]{3})+)")
_OTHER_BASE = re.compile(r"0x[0-9a-fA-F]+|0o[0-7]+")
_FRACTION = re.compile(r"[-+]?(\.[0-9]+|[0-9]+(\.[0-9]*)?)([eE][-+]?[0-9]+)?")
_NOT_FINITE = re.compile(r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)")
_NEVER_WRITTEN = re.compile(r"[-+]?0[0-9o]+|[-+]\.[0-9]+")  # As a number, that is.
_BARE_TEXT = re.compile(r"[A-Za-z_/][A-Za-z0-9_./+-]*")


class Unquoted(str):
    """A value that stood without quotes, so that it may be text, a number or a switch."""


class Map(dict[Any, Any]):
    """A map that knows the line of each key."""

    def __init__(self) -> None:
        self.lines: dict[Any, int] = {}


class BadYaml(ValueError):
    """The problem never quotes a value, which may be a secret."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem)
        self.problem, self.line = problem, line


def given_twice(name: str, first: int, second: int) -> BadYaml:
    lines = f"on line {first}" if first == second else f"on line {min(first, second)} and line {max(first, second)}"
    return BadYaml(f"{name} is given twice, {lines}. Keep one, or join the two.")


def parse_yaml(text: str | bytes, written: bool = False) -> Any:
    """Maps, lists, None and text. `written` says that a program wrote it, to which 08 can only have been text."""
    if len(text) > MAX_BYTES:
        raise BadYaml(f"more than {MAX_BYTES // 2**20} MB of settings. Name many files by their folder or a glob.")
    return _Reader(text, written).document()


class _Node(NamedTuple):
    value: Any
    values: int
    characters: int
    depth: int


class _Reader:
    """Builds values from the parser's events. It counts an alias as all that it stands for, and stops at a limit."""

    def __init__(self, text: str | bytes, written: bool) -> None:
        self._events: Iterator[Any] = YAML(typ="safe", pure=True).parse(text)
        self._written = written
        self._anchors: dict[str, _Node | None] = {}
        self._values = self._characters = self._deepest = 0

    def document(self) -> Any:
        documents = []
        while not isinstance(event := self._next(), yaml_events.StreamEndEvent):
            if isinstance(event, yaml_events.NodeEvent) and (value := self._node(event, [])) is not None:
                documents.append(value)
            if len(documents) > 1:
                raise BadYaml("a second document begins. Give each as a --config of its own.", _line(event))
        return documents[0] if documents else None

    def _next(self) -> Any:
        try:
            return next(self._events)
        except MarkedYAMLError as error:  # Its own text quotes the line.
            line = error.problem_mark.line + 1 if error.problem_mark else None
            raise BadYaml(f"not valid YAML ({error.problem or _NOT_TEXT}).", line) from None
        except YAMLError:
            raise BadYaml(f"not valid YAML ({_NOT_TEXT}).") from None
        except (AssertionError, ValueError, OverflowError):  # As the library meets an unknown version or escape.
            raise BadYaml("not valid YAML (an unknown %YAML version, or an escape that is no character).") from None

    def _node(self, event: Any, path: list[str]) -> Any:
        if isinstance(event, yaml_events.AliasEvent):
            return self._alias(event, len(path))
        if event.tag not in _TAGS:
            raise BadYaml("a tag, which settings do not take. Put text that begins with ! in quotes.", _line(event))
        values, characters, deepest = self._values, self._characters, self._deepest
        self._deepest = 0
        self._count(event, 1, len(event.value) if isinstance(event, yaml_events.ScalarEvent) else 0, len(path))
        if event.anchor:
            self._anchors[event.anchor] = None
        value: Any
        if isinstance(event, yaml_events.ScalarEvent):
            value = self._scalar(event)
        elif isinstance(event, yaml_events.SequenceStartEvent):
            value = [self._node(item, [*path, str(index)]) for index, item in enumerate(self._inside())]
        else:
            value = self._map(path)
        if event.anchor:
            size = self._values - values, self._characters - characters, self._deepest - len(path)
            self._anchors[event.anchor] = _Node(value, *size)
        self._deepest = max(deepest, self._deepest)
        return value

    def _inside(self) -> Iterator[Any]:
        while not isinstance(event := self._next(), yaml_events.CollectionEndEvent):
            yield event

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise BadYaml("an alias with no anchor before it. Put text that begins with * in quotes.", _line(event))
        if (node := self._anchors[event.anchor]) is None:
            raise BadYaml("an alias stands inside what it refers to. Remove it.", _line(event))
        self._count(event, node.values, node.characters, depth + node.depth)
        return node.value

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise BadYaml(f"nested more than {MAX_DEPTH} deep. Look for a missing bracket.", _line(event))
        if self._values > MAX_VALUES or self._characters > MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {MAX_BYTES // 2**20} MB"
            raise BadYaml(f"more than {limits}, with each alias written out. Use fewer.", _line(event))

    def _scalar(self, event: Any) -> str | None:
        text = event.value
        is_quoted = event.tag in ("!", f"{_STANDARD}str") if event.tag else event.style is not None
        if is_quoted or (self._written and _NEVER_WRITTEN.fullmatch(text)):
            return str(text)
        return unquoted(text) if text else None

    def _map(self, path: list[str]) -> Map:
        found, merged = Map(), []
        for event in self._inside():
            key = self._key(event, path)
            for spelling in (str(key), _whole_key(str(key))):
                if spelling in found.lines:
                    raise given_twice(".".join([*path, str(key)]), found.lines[spelling], _line(event))
            found.lines[key] = _line(event)
            value = self._node(self._next(), [*path, str(key)])
            if key == "<<" and getattr(event, "style", None) is None:
                merged = value if isinstance(value, list) else [value]
            else:
                found[key] = value
        if not all(isinstance(other, Map) for other in merged):
            raise BadYaml("<< takes a map, or a list of maps.", found.lines["<<"])
        whole = Map()
        for other in (*reversed(merged), found):
            whole.update(other)
            whole.lines.update(other.lines)
        return whole

    def _key(self, event: Any, path: list[str]) -> str | int:
        key = self._node(event, [*path, "?"])
        if key is None and isinstance(event, yaml_events.ScalarEvent):
            key = event.value
        if not isinstance(key, str):
            raise BadYaml("a map or a list stands as a key. Put text that has brackets in quotes.", _line(event))
        return _whole_key(str(key)) if isinstance(key, Unquoted) else key


def _whole_key(text: str) -> str | int:
    return int(text) if re.fullmatch(r"0|-?[1-9][0-9]{0,17}", text) else text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def unquoted(text: str) -> Unquoted | None:
    return None if text and text in _NULLS else Unquoted(text)


def untyped(value: Any, numbers_as_typed: bool = False, switches_as_text: bool = False) -> Any:
    """A value for which no type is declared. What is plainly true, false or a number becomes that.

    With `numbers_as_typed`, one that would print otherwise, such as 007 or 1.10, stays text.
    """
    if type(value) in (Map, dict):
        return {key: untyped(item, numbers_as_typed, switches_as_text) for key, item in value.items()}
    if type(value) is list:
        return [untyped(item, numbers_as_typed, switches_as_text) for item in value]
    if not isinstance(value, Unquoted):
        return value
    text = str(value)
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if text.lower() in _SWITCHES and not switches_as_text:  # As text, "no" would count as true.
        switch = str(text.lower() in ("yes", "on")).lower()
        raise BadYaml(f"has {text}, which could be a switch or text. Write {switch}, or '{text}' with its quotes.")
    number = _number(text)
    is_respelt = number is not None and text not in (str(number), _spelling(number))
    return text if number is None or (numbers_as_typed and is_respelt) else number


def _number(text: str) -> int | float | None:
    if len(text) > 400:
        return None
    if _WHOLE.fullmatch(text):
        return int(text)
    if _OTHER_BASE.fullmatch(text):
        return int(text, 0)
    if _FRACTION.fullmatch(text):
        return float(text)
    return float(text.replace(".", "")) if _NOT_FINITE.fullmatch(text) else None


def _spelling(number: int | float) -> str:
    """One that YAML 1.1 reads too, to which 1e-06 is text."""
    text = repr(number).replace("inf", ".inf").replace("nan", ".nan")
    return text if "." in text else text.replace("e", ".0e")


class _Writer(SafeRepresenter):
    """Writes what every version of YAML reads alike."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def text(self, text: str) -> Any:
        is_word = text.lower() in (*_SWITCHES, "y", "n", "true", "false", "null")
        is_bare = _BARE_TEXT.fullmatch(text) and not is_word
        return self.represent_scalar(f"{_STANDARD}str", text, style=None if is_bare else '"')

    def fraction(self, number: float) -> Any:
        return self.represent_scalar(f"{_STANDARD}float", _spelling(number))


_Writer.add_representer(str, _Writer.text)
_Writer.add_representer(float, _Writer.fraction)


def dump_yaml(value: Any) -> str:
    yaml, text = YAML(typ="safe", pure=True), StringIO()
    yaml.Representer, yaml.default_flow_style, yaml.width = _Writer, False, MAX_BYTES
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(value, text)
    return text.getvalue()
