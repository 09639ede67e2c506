"""From a YAML file, or any nested map, to settings by their flags' names."""

import codecs
import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.experiment.precedence import Layer
from toolkit.paths import SOURCES, in_home
from toolkit.settings import (
    CHANGED_MARK,
    CONFIG_FORMAT,
    CONFIG_HEADER,
    SettingError,
    Settings,
    not_a_section,
    not_a_setting,
)
from toolkit.yaml_text import MAX_BYTES, MAX_DEPTH, BadYaml, Map, Unquoted, given_twice, parse_yaml, untyped

_NO_NAMES = ("weight", "quoted", "skip_broken", "special_tokens")  # Of the entries of a source.


def read_config(path: str, flags: Collection[str]) -> Layer:
    try:
        with Path(os.path.expanduser(path)).open("rb") as file:  # noqa: PTH111
            text = file.read(MAX_BYTES + 1).removeprefix(codecs.BOM_UTF8)
    except (OSError, ValueError) as error:
        reason = error.strerror if isinstance(error, OSError) else error
        raise UsageError(f"--config {path}: {reason}. Give a YAML file's path.") from None
    header = re.match(rf"{CONFIG_HEADER} (\d{{1,9}})".encode(), text)
    if header and int(header[1]) > CONFIG_FORMAT:
        raise UsageError(f"{path} has config format {int(header[1])}; this version reads {CONFIG_FORMAT}. Upgrade.")
    if header and CHANGED_MARK.encode() in text:
        log.info("%s has only the last launch of a run that changed on its way. launches/ beside it has each.", path)
    try:
        content = parse_yaml(text, written=bool(header))
        if isinstance(content, Mapping):
            values = by_flag(content, flags)
            return Layer(_without_trust(values, path) if header else values, path, is_stored=bool(header))
    except BadYaml as error:
        where = f"{path}, line {error.line}" if error.line else path
        raise UsageError(f"{where}: {error.problem}") from None
    except SettingError as error:
        raise UsageError(f"{path}: {error.name} {error.problem}") from None
    raise UsageError(f"--config {path} holds no settings. Write them as `name: value`, such as `max_steps: 100`.")


def _without_trust(values: dict[str, Any], path: str) -> dict[str, Any]:
    """A run's config.yaml may be anyone's, so it cannot let a model's code run."""
    trust = [name for name in values if name.endswith(".trust_remote_code")]
    for name in trust:
        if str(values[name]).lower() != "false":
            log.info("%s cannot grant trust. If you trust that code, give --%s yourself.", path, name)
    return {name: value for name, value in values.items() if name not in trust}


def by_flag(content: Mapping[Any, Any], flags: Collection[str]) -> dict[str, Any]:
    """Settings by dotted name, however the maps and the dotted keys of `content` divide those names."""
    values: dict[str, Any] = {}
    lines: dict[tuple[str, ...], int] = {}
    for name, keys, value, line in _entries(content, flags):
        if len(keys) > MAX_DEPTH:
            raise SettingError(name, f"has a key that is nested more than {MAX_DEPTH} deep.")
        if line:
            _refuse_repeat(lines, (name, *keys), value, line)
        _put(values, [name, *keys], value)
    return {name: _as_meant(name, value) for name, value in values.items()}


def _put(values: dict[Any, Any], keys: list[Any], value: Any) -> None:
    """Each map is made anew, since an alias may share the one that is given."""
    key, *inner = keys
    if not inner and type(value) not in (Map, dict):
        values[key] = value
        return
    if not isinstance(values.get(key), dict):
        values[key] = {}
    if inner:
        _put(values[key], inner, value)
    else:
        for own, item in value.items():
            _put(values[key], [own], item)


def _entries(
    content: Mapping[Any, Any], flags: Collection[str], section: str = ""
) -> Iterator[tuple[str, list[str], Any, int | None]]:
    """For each key that reaches a setting: its name, the keys inside its map, the value and the line."""
    sections = {name[:at] for name in flags for at, letter in enumerate(name) if letter == "."}
    for key, value in content.items():
        name, keys = section, str(key).split(".")
        while keys and name not in flags:
            name = f"{name}.{keys.pop(0)}" if name else keys.pop(0)
            if name not in flags and name not in sections:
                raise not_a_setting(name, flags)
        if name in flags:
            line = content.lines.get(key) if isinstance(content, Map) else None
            yield name, keys, value, line
        elif isinstance(value, Settings):
            fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            yield from _entries(fields, flags, name)
        elif isinstance(value, Mapping):
            yield from _entries(value, flags, name)
        elif value is not None:
            raise not_a_section(name, flags)


def _refuse_repeat(lines: dict[tuple[str, ...], int], place: tuple[str, ...], value: Any, line: int) -> None:
    """`lines` has the place of each value so far, and under a last key of "" that of each map."""
    if isinstance(value, Map):
        for key, item in value.items():
            _refuse_repeat(lines, (*place, f"{key}" or " "), item, value.lines[key])
        return
    outer = [place[:length] for length in range(1, len(place))]
    for other in (*outer, place, (*place, "")):
        if other in lines:
            raise given_twice(".".join(filter(None, other)), lines[other], line)
    lines |= {place: line} | {(*each, ""): line for each in outer}


def _as_meant(name: str, value: Any) -> Any:
    """A setting whose type leaves open what an unquoted value is, by what the setting is for."""
    try:
        if name in SOURCES:
            return _source(value)
        if name == "data.template_args":  # A template prints them.
            return untyped(value, numbers_as_typed=True)
        if name in ("optim.args", "schedule.args"):  # The signature of their class tells a switch from text.
            return untyped(value, switches_as_text=True)
    except BadYaml as error:
        raise SettingError(name, error.problem) from None
    return in_home(name, value)


def _source(value: Any) -> Any:
    """A file or a column that is named 2024 or 1.10 stays text."""
    if type(value) in (Map, dict):
        return {
            key: untyped(item, switches_as_text=True) if key in _NO_NAMES else _source(item)
            for key, item in value.items()
        }
    if type(value) is list:
        return [_source(item) for item in value]
    return str(value) if isinstance(value, Unquoted) else value
