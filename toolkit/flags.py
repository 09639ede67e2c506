"""Flags and YAML files for a config dataclass. A field's docstring is its help text."""

import argparse
import ast
import dataclasses
import inspect
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar, get_args, get_origin

import yaml

from toolkit.errors import UsageError, suggest
from toolkit.settings import (
    CONFIG_FORMAT,
    CONFIG_HEADER,
    SettingError,
    Settings,
    alternatives,
    field_types,
    merge,
    parse_yaml,
)

S = TypeVar("S", bound=Settings)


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


def parse(cls: type[S], argv: Sequence[str], defaults: Mapping[str, Any], description: str = "") -> S:
    """The recipe's defaults, then each `--config` file, then the flags, wherever they stand."""
    sections = [field.name for field in dataclasses.fields(cls)]
    flags = {flag.name: flag for flag in flags_of(cls.from_dict(defaults))}
    named = [word[2:].split("=")[0] for word in argv if word.startswith("--") and word not in ("--config", "--help")]
    maps = tuple(f"{name}." for name, flag in flags.items() if flag.takes(dict))
    keys = {name for name in named if name.startswith(maps)}
    for name in named:
        if name not in {*flags, *keys, "config"}:
            raise UsageError(f"--{name} is not a flag. {_nearest_flag(name, flags)} --help lists them all.")

    given = vars(_parser(flags, keys, description).parse_args(argv))
    values, origins = merge({}, defaults, sections), []
    for path in given.pop("config", []):
        content = merge({}, _read(path), sections)
        values = merge(values, content)
        origins.append((path, content))
    values = merge(values, {name: _value(name, text, flags.get(name)) for name, text in given.items()}, sections)
    try:
        return cls.from_dict(values)
    except SettingError as error:
        for path, content in reversed(origins):
            if error.name not in given and _holds(content, error.name):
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
    if not isinstance(content, Mapping):
        raise UsageError(f"--config {path} holds no settings. Write them as `name: value`, such as `max_steps: 100`.")
    return content


def _holds(content: Any, name: str) -> bool:
    key, _, rest = name.partition(".")
    return isinstance(content, Mapping) and key in content and (not rest or _holds(content[key], rest))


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
