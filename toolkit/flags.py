"""The command line for a config dataclass. A field's docstring is its help text."""

import argparse
import ast
import dataclasses
import inspect
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import pairwise
from typing import Any, Generic, Literal, NamedTuple, NoReturn, get_args, get_origin

from toolkit.config_files import by_flag, read_config
from toolkit.console import log
from toolkit.errors import UsageError
from toolkit.experiment.precedence import Layer, Whole, let_later_win, overlay
from toolkit.paths import SOURCES
from toolkit.settings import (
    S,
    SettingError,
    Settings,
    alternatives,
    convert,
    field_types,
)
from toolkit.unknown_settings import flag_hint
from toolkit.urls import without_secrets
from toolkit.yaml_text import BadYaml, parse_yaml, unquoted

# What --help shows, in this order, of the flags that a recipe has. Those that the recipe declares itself come first.
EVERYDAY = (
    *("model.name", "model.overrides", "lora.rank", "teacher.name", "student.size", "dpo.beta"),
    *("data.train", "data.validation", "data.seq_len", "data.chat_template", "data.prefix", "data.labels"),
    *("output_dir", "max_steps", "epochs", "batch_size", "optim.lr", "schedule.name"),
    *("micro_batch_size", "activation_checkpointing", "precision"),
    *("checkpoint.every", "eval.every", "eval.metrics", "eval.only", "preview", "dry_run"),
)


class Flag(NamedTuple):
    name: str
    kind: Any
    default: Any
    section: type[Settings]

    @property
    def help(self) -> str:
        """The field's docstring. Reading it means parsing source code, so it is done only when asked for."""
        field = self.name.rpartition(".")[2]
        texts = (_docstrings(base).get(field) for base in self.section.__mro__[:-1])
        return next(filter(None, texts), "")

    @property
    def is_the_recipes_own(self) -> bool:
        ours = next(base for base in self.section.__mro__ if base.__module__.startswith("toolkit."))
        return self.name.rpartition(".")[2] not in field_types(ours)

    def takes(self, container: type) -> bool:
        return any(option is Any or get_origin(option) is container for option in alternatives(self.kind))


def flags_of(settings: Settings, prefix: str = "") -> Iterator[Flag]:
    """Every flag of a config, with that config's values as the defaults."""
    kinds = field_types(type(settings))
    for field in dataclasses.fields(settings):
        value = getattr(settings, field.name)
        if isinstance(value, Settings):
            yield from flags_of(value, f"{prefix}{field.name}.")
        else:
            yield Flag(prefix + field.name, kinds[field.name], value, type(settings))


class CommandLine(Generic[S]):
    """Each `--config` file and then the flags, wherever they stand, over a recipe's defaults."""

    def __init__(self, cls: type[S], argv: Sequence[str], defaults: Mapping[str, Any], description: str = "") -> None:
        without_secrets(" ".join(argv))  # Makes them known, before any message could show them.
        self._cls = cls
        self._flags = flags = {flag.name: flag for flag in flags_of(cls.from_dict(defaults))}
        paths, typed = _parse(argv, flags, description)
        self.files = [read_config(path, flags) for path in paths]
        self.typed = Layer(_typed_values(typed, flags))
        self.typed_names = [name for name, _ in typed]
        """Each flag as it was typed, which may name a key in a map."""
        layers = [Layer(by_flag(defaults, flags)), *self.files, self.typed]
        self.displaced = let_later_win(layers, self._converted)
        """What the files and the defaults had, and a later setting has done away with."""
        self._defaults, self._given = layers[0].values, overlay(layer.values for layer in layers[1:])
        self.defaults = cls.from_dict(self._defaults)

    def _converted(self, name: str, value: Any) -> Any:
        """A value that is wrong stays as it is, for `config` to refuse."""
        try:
            return convert(value, self._flags[name].kind)
        except SettingError:
            return value

    def given(self) -> dict[str, Any]:
        """The settings that the command names, by dotted name. Each is converted alone; `config` checks them."""
        found, values = {}, overlay([self._defaults, self._given])
        for name, flag in self._flags.items():
            if name in self._given:
                with suppress(SettingError):
                    found[name] = convert(values[name], flag.kind)
        return found

    def config(self, inherited: Mapping[str, Any] | None = None) -> S:
        """With the `inherited` settings, by dotted name, in the place of the defaults."""
        try:
            return self._cls.from_dict(overlay([self._defaults, inherited or {}, self._given]))
        except SettingError as error:
            for layer in (self.typed, *reversed(self.files)):
                if not layer.holds(error.name):
                    continue
                if layer.path:
                    raise UsageError(f"{layer.path}: {error.name} {error.problem}") from None
                break
            raise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.endswith("expected one argument"):
            message += ". Write a value that begins with - as --FLAG=VALUE"
        raise UsageError(f"{message}. --help explains the flags.")


class _InOrder(argparse.Action):
    def __call__(
        self, parser: argparse.ArgumentParser, namespace: argparse.Namespace, values: object, option: str | None = None
    ) -> None:
        namespace.typed.append((self.option_strings[0][2:], values))


def _parse(
    argv: Sequence[str], flags: Mapping[str, Flag], description: str
) -> tuple[list[str], list[tuple[str, str | list[str]]]]:
    """The config files, and each flag with its text, in the order typed."""
    named = [word[2:].split("=")[0] for word in argv if word.startswith("--")]
    maps = tuple(f"{name}." for name, flag in flags.items() if flag.takes(dict))
    keys = {name for name in named if name.startswith(maps) and all(name.split("."))}
    for name in named:
        if name not in {*flags, *keys, "config", "help", "help_all"}:
            raise UsageError(f"--{name} is not a flag. {flag_hint(name, flags)} --help_all lists them all.")
    parser = _parser(flags, keys, description, argv)
    found = parser.parse_args(argv, argparse.Namespace(config=[], typed=[]))
    return found.config, found.typed


def _parser(flags: Mapping[str, Flag], keys: set[str], description: str, argv: Sequence[str]) -> _Parser:
    shows_all = "--help_all" in argv
    parser = _Parser(
        description=description,
        usage="accelerate launch %(prog)s [--config FILE] [--FLAG VALUE ...]",
        allow_abbrev=False,
        add_help=False,
        argument_default=argparse.SUPPRESS,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("-h", "--help", action="help", help="Show the everyday flags.")
    parser.add_argument("--help_all", action="help", help=f"Show all {len(flags)} flags, by section.")
    parser.add_argument("--config", action="append", metavar="FILE", help="A YAML file of these settings; flags win.")
    if shows_all:
        shown = dict(flags)
    else:
        shown = _everyday(flags) if any(word.startswith(("-h", "--help")) for word in argv) else {}
    groups: dict[str, Any] = {"": parser}
    for name, flag in {**shown, **flags}.items():
        section = name.rpartition(".")[0] if shows_all else ""
        if section not in groups:
            groups[section] = parser.add_argument_group(section, textwrap.fill(section_help(flag.section), 76))
        text = _help_text(flag) if name in shown else argparse.SUPPRESS
        groups[section].add_argument(f"--{name}", action=_InOrder, help=text, **_value_options(flag))
    for key in keys:
        parser.add_argument(f"--{key}", dest=key, action=_InOrder, help=argparse.SUPPRESS)
    return parser


def _everyday(flags: Mapping[str, Flag]) -> dict[str, Flag]:
    own = [name for name, flag in flags.items() if flag.is_the_recipes_own]
    return {name: flags[name] for name in (*own, *EVERYDAY) if name in flags}


def _help_text(flag: Flag) -> str:
    default = "" if flag.default in (None, {}, [], "") else f" (default: {spelt(flag.default)})"
    return (flag.help + default).replace("%", "%%")


def _value_options(flag: Flag) -> dict[str, Any]:
    """argparse's options for the values that a flag takes."""
    first, *others = alternatives(flag.kind)
    if first is bool:
        words = [word for other in others if get_origin(other) is Literal for word in get_args(other)]
        return {"nargs": "?", "const": "true", "metavar": "|".join(["true", "false", *words])}
    if get_origin(first) is Literal:
        return {"metavar": "|".join(get_args(first))}
    metavar = "N" if first is int else flag.name.rpartition(".")[2].upper()
    return {"metavar": metavar, "nargs": "+" if flag.takes(list) else None}


def section_help(section: type[Settings]) -> str:
    """The class's docstring, unless that is the signature which a dataclass writes for itself."""
    text = section.__doc__ or ""
    return "" if text.startswith(f"{section.__name__}(") else " ".join(text.split())


def spelt(value: Any) -> str:
    """A value as one would type it after its flag."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def _typed_values(typed: Sequence[tuple[str, str | list[str]]], flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Of a flag that is typed twice the last counts, so that a script can append to a command."""
    values: dict[str, Any] = {}
    texts: dict[str, str | list[str]] = {}
    for name, text in typed:
        if texts.setdefault(name, text) != text:
            log.info("--%s is given more than once, and only the last counts.", name)
        texts[name] = text
        try:
            own = by_flag({name: _value(text, flags.get(name))}, flags)
        except BadYaml as error:
            raise UsageError(f"--{name}: {error.problem} It is read as YAML, such as '[0.9, 0.95]'.") from None
        if name in SOURCES and name in flags and isinstance(own[name], dict):
            own[name] = Whole(own[name])
        values = overlay([values, own])
    return values


def _value(text: str | list[str], flag: Flag | None) -> Any:
    """Only what brackets enclose is read as YAML; and for a key in a map, which has no `flag`, what quotes do."""
    if isinstance(text, list):
        if len(text) > 1:
            return text
        text = text[0]
    ends = text.strip()[:1] + text.strip()[-1:] if len(text) > 1 else ""
    if flag is None:
        is_open = ends[:1] in ("[", "{") and not {"]", "}"} & set(text)  # A list that the shell has split.
        return parse_yaml(text) if ends in ("[]", "{}", "''", '""') or is_open else unquoted(text)
    takes_text = bool({str, Any} & {*alternatives(flag.kind)})
    for brackets, container in (("[]", list), ("{}", dict)):
        if flag.takes(container) and (ends == brackets or (text.startswith(brackets[0]) and not takes_text)):
            try:
                return parse_yaml(text)
            except BadYaml:
                if str not in alternatives(flag.kind):  # Or it is a text such as "[INST] Hello [/INST]".
                    raise
    return None if text == "null" and flag.kind is Any else text


@cache
def _docstrings(cls: type) -> dict[str, str]:
    """Of the fields that this very class declares."""
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0]
    except (OSError, TypeError):  # A class typed into a prompt has no source, and so no help.
        return {}
    found = {}
    for node, following in pairwise(ast.iter_child_nodes(definition)):
        match node, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found
