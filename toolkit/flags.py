"""Flags and YAML files for a config dataclass. A field's docstring is its help text."""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, NoReturn, get_args, get_origin

import yaml

from toolkit.console import log
from toolkit.errors import UsageError, suggest
from toolkit.settings import (
    CHANGED_MARK,
    CONFIG_FORMAT,
    CONFIG_HEADER,
    S,
    SettingError,
    Settings,
    alternatives,
    convert,
    field_types,
    merge,
    parse_yaml,
)
from toolkit.urls import without_secrets


class Flag(NamedTuple):
    name: str
    kind: Any
    default: Any
    help: str

    def takes(self, container: type) -> bool:
        return any(option is Any or get_origin(option) is container for option in alternatives(self.kind))


def flags_of(settings: Settings, prefix: str = "") -> Iterator[Flag]:
    """Every flag of a config, with that config's values as the defaults."""
    helps = _docstrings(type(settings))
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from flags_of(value, f"{prefix}{field.name}.")
        else:
            yield Flag(prefix + field.name, field_types(type(settings))[field.name], value, helps.get(field.name, ""))


class CommandLine(Generic[S]):
    """Each `--config` file and then the flags, wherever they stand, over a recipe's defaults."""

    def __init__(self, cls: type[S], argv: Sequence[str], defaults: Mapping[str, Any], description: str = "") -> None:
        without_secrets(" ".join(argv))  # Makes them known, before any message could show them.
        self._cls, self._sections = cls, [field.name for field in dataclasses.fields(cls)]
        self._defaults, self.defaults = merge({}, defaults, self._sections), cls.from_dict(defaults)
        self._flags = flags = {flag.name: flag for flag in flags_of(self.defaults)}
        named = [word[2:].split("=")[0] for word in argv if word.startswith("--")]
        maps = tuple(f"{name}." for name, flag in flags.items() if flag.takes(dict))
        keys = {name for name in named if name.startswith(maps)}
        for name in named:
            if name not in {*flags, *keys, "config", "help"}:
                raise UsageError(f"--{name} is not a flag. {_nearest_flag(name, flags)} --help lists them all.")

        typed = vars(_parser(flags, keys, description).parse_args(argv))
        self._files = [(path, merge({}, _read(path), self._sections)) for path in typed.pop("config", [])]
        self._typed = {name: _value(name, text, flags.get(name)) for name, text in typed.items()}
        self._given: dict[str, Any] = {}
        for values in (*(content for _, content in self._files), self._typed):
            self._given = merge(self._given, values, self._sections)

    def given(self) -> dict[str, Any]:
        """The settings that the command names, by dotted name. Each is converted alone; `config` checks them."""
        found = {}
        for name, flag in self._flags.items():
            if _holds(self._given, name):
                value = _look_up(merge(self._defaults, self._given), name)
                with suppress(SettingError):
                    found[name] = convert(value, flag.kind)
        return found

    def config(self, inherited: Mapping[str, Any] | None = None) -> S:
        """With the `inherited` settings, by dotted name, in the place of the defaults."""
        values = merge(merge(self._defaults, inherited or {}, self._sections), self._given)
        try:
            return self._cls.from_dict(values)
        except SettingError as error:
            for path, content in reversed(self._files):
                if error.name not in self._typed and _holds(content, error.name):
                    raise UsageError(f"{path}: {error.name} {error.problem}") from None
            raise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. --help explains the flags.")


def _parser(flags: Mapping[str, Flag], keys: set[str], description: str) -> _Parser:
    parser = _Parser(
        description=description,
        usage="accelerate launch %(prog)s [--config FILE] [--FLAG VALUE ...]",
        allow_abbrev=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--config", action="append", metavar="FILE", help="A YAML file of these settings; flags win.")
    groups: dict[str, Any] = {"": parser}
    for flag in flags.values():
        section = flag.name.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(section)
        options: dict[str, Any] = {"metavar": flag.name.rpartition(".")[2].upper()}
        first = alternatives(flag.kind)[0]
        if first is bool:
            options = {"nargs": "?", "const": "true", "metavar": "true|false"}
        elif get_origin(first) is Literal:
            options["metavar"] = "|".join(get_args(first))
        elif flag.takes(list):
            options["nargs"] = "+"
        default = "" if flag.default in (None, {}, [], "") else f" (default: {flag.default})"
        groups[section].add_argument(f"--{flag.name}", help=(flag.help + default).replace("%", "%%"), **options)
    for key in keys:
        parser.add_argument(f"--{key}", dest=key, help=argparse.SUPPRESS)
    return parser


def _value(name: str, text: str | list[str], flag: Flag | None) -> Any:
    """A flag's value stays text, for its field to convert, except where no field declares its type."""
    if isinstance(text, list):
        if len(text) > 1:
            return text
        text = text[0]
    if flag and not (flag.takes(dict) and text.startswith("{")) and not (flag.takes(list) and text.startswith("[")):
        return text
    try:
        return parse_yaml(text)
    except yaml.YAMLError:
        raise UsageError(f"--{name}: its value cannot be read. Write it as in YAML, such as '[0.9, 0.95]'.") from None


def _nearest_flag(name: str, flags: Mapping[str, Flag]) -> str:
    same_ending = [known for known in flags if known.endswith(f".{name}")]
    return f"Did you mean --{' or --'.join(same_ending)}?" if same_ending else suggest(name, flags, "--")


def _read(path: str) -> Mapping[str, Any]:
    try:
        content = parse_yaml(text := Path(path).read_bytes())
    except OSError as error:
        raise UsageError(f"--config {path}: {error.strerror}. Give the path of a YAML file.") from None
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)  # The error's own text quotes the line, which may hold a secret.
        where = f"{path}, line {mark.line + 1}" if mark else path
        raise UsageError(f"{where}: not valid YAML ({getattr(error, 'problem', 'it is not UTF-8 text')}).") from None
    if (header := re.match(rf"{CONFIG_HEADER} (\d+)".encode(), text)) and int(header[1]) > CONFIG_FORMAT:
        raise UsageError(f"{path} has config format {int(header[1])}; this version reads {CONFIG_FORMAT}. Upgrade.")
    if CHANGED_MARK.encode() in text:
        log.info("%s has only the last launch of a run that changed on its way. launches/ beside it has each.", path)
    if not isinstance(content, Mapping):
        raise UsageError(f"--config {path} holds no settings. Write them as `name: value`, such as `max_steps: 100`.")
    return content


def _holds(content: Any, name: str) -> bool:
    key, _, rest = name.partition(".")
    return isinstance(content, Mapping) and key in content and (not rest or _holds(content[key], rest))


def _look_up(content: Any, name: str) -> Any:
    for key in name.split("."):
        content = content[key]
    return content


def _docstrings(cls: type) -> dict[str, str]:
    found = {}
    for base in reversed(cls.__mro__[:-1]):
        try:
            definition: Any = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0]
        except (OSError, TypeError):  # A class typed into a prompt has no source, and so no help.
            continue
        for node, following in pairwise(definition.body):
            match node, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = " ".join(text.split())
    return found
