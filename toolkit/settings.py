"""The base of every config dataclass: one validator for Python, YAML and flags."""

import dataclasses
import math
import os
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import suppress
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, Self, TypeVar, Union, get_args, get_origin, get_type_hints

from toolkit.errors import UsageError, suggest
from toolkit.unknown_settings import key_hint, trainer_hint
from toolkit.urls import is_url, scrubbed, without_secrets
from toolkit.yaml_text import BadYaml, untyped

CONFIG_FORMAT = 1
CONFIG_HEADER = "# toolkit config format"
CHANGED_MARK = "# This run changed on its way"

Kind = Literal["experiment", "upkeep", "launch"]


class Leaf(NamedTuple):
    name: str
    """As its flag has it, such as optim.lr."""
    value: Any
    """As it may be stored: plain, and without the secrets of URLs."""
    kind: Kind
    given: bool
    """Whether it was set, as opposed to left at its default."""


class SettingError(UsageError):
    """A wrong setting. Each enclosing section puts its own name in front, which spells the flag."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return scrubbed(f"--{self.name} {self.problem}")


def setting(
    default: Any,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    below: float | None = None,
    neutral: bool = False,
    secret: bool = False,
    per_launch: bool = False,
) -> Any:
    """A field of a config, with an optional range. A class as the default stands for a new instance of it.

    A setting is part of the experiment, unless it is `neutral` (upkeep, such as an interval) or `per_launch` (such as
    the layout). A resume inherits all but the last kind. A secret is written nowhere.
    """
    kind: Kind | None = None
    if per_launch:
        kind = "launch"
    elif neutral:
        kind = "upkeep"
    metadata = {"minimum": minimum, "maximum": maximum, "below": below, "kind": kind, "secret": secret}
    if isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


class _Tracked:
    """What a config remembers of its fields. It is no dataclass, so these are no fields themselves."""

    _given: frozenset[str]
    """Those that were set, as opposed to left at their defaults."""
    _derived: frozenset[str]
    """Those that `derive` has filled in."""


@dataclasses.dataclass
class Settings(_Tracked):
    """A dataclass whose values are converted to their declared types and checked when it is made."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        names = [field.name for field in dataclasses.fields(cls)]
        for name in kwargs.keys() - cls.__dataclass_fields__.keys():
            if hint := trainer_hint(name, setting_names(cls)):
                raise SettingError(name, f"is not a setting. {hint} {cls.__name__}.from_dict takes dotted names.")
        made = super().__new__(cls)
        vars(made).update(_given=frozenset([*names[: len(args)], *kwargs]), _derived=frozenset())
        return made

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):  # Not the first assignment, which is the constructor's.
            vars(self).update(_given=self._given | {name}, _derived=self._derived - {name})
        super().__setattr__(name, value)

    def __post_init__(self) -> None:
        kinds = field_types(type(self))
        for field in dataclasses.fields(self):
            given, kind = getattr(self, field.name), kinds[field.name]
            plain(given)  # Makes its secrets known, before any message could show them.
            if _is_section(kind) and not isinstance(given, kind | Mapping | None):
                raise not_a_section(field.name, setting_names(type(self)))
            try:
                value = convert(given, kind)
                _check_range(value, field.metadata)
            except SettingError as error:
                problem = "is not valid." if field.metadata.get("secret") else error.problem
                raise SettingError(f"{field.name}.{error.name}".rstrip("."), problem) from None
            vars(self)[field.name] = value

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build from nested dictionaries. An unknown key is an error."""
        values = merge({}, values, field_types(cls))
        if name := next(_unknown_keys(cls, values), None):
            raise not_a_setting(name, setting_names(cls))
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Nested dictionaries of plain values, as in config.yaml."""
        return {field.name: plain(asked(self, field.name)) for field in self._open_fields()}

    def _need(self, met: bool, what: str, *names: str) -> None:
        """Refuse settings that were changed from their defaults and would have no effect."""
        if met:
            return
        for field in dataclasses.fields(self):
            if field.name in names and getattr(self, field.name) not in (field.default, []):
                raise SettingError(field.name, f"has no effect without {what}. Add that, or drop this.")

    def _open_fields(self) -> list[dataclasses.Field[Any]]:
        return [field for field in dataclasses.fields(self) if not field.metadata.get("secret")]

    def leaves(self, prefix: str = "", kind: Kind = "experiment") -> Iterator[Leaf]:
        """Each setting, those of the sections included. One that declares no kind has its section's."""
        for field in self._open_fields():
            value, own = asked(self, field.name), field.metadata.get("kind") or kind
            if isinstance(value, Settings):
                yield from value.leaves(f"{prefix}{field.name}.", own)
            else:
                yield Leaf(prefix + field.name, plain(value), own, field.name in self._given)


S = TypeVar("S", bound=Settings)


def flat(settings: Settings) -> dict[str, Any]:
    return {leaf.name: leaf.value for leaf in settings.leaves()}


def derive(settings: Settings, name: str, value: Any) -> None:
    """Give a field that is 0 a value that follows from the data. It is stored as 0, so each launch finds it anew."""
    vars(settings).update({name: value, "_derived": settings._derived | {name}})


def asked(settings: Settings, name: str) -> Any:
    """A field's value; 0 if it was derived."""
    return 0 if name in settings._derived else getattr(settings, name)


def copied(settings: S, values: Mapping[str, Any] | None = None) -> S:
    """A checked copy, which remembers what was given. `values`, by dotted name, replace others and do not count."""
    changes = {}
    for name, value in merge({}, values or {}, field_types(type(settings))).items():
        section = getattr(settings, name)
        try:
            changes[name] = copied(section, value) if isinstance(section, Settings) else value
        except SettingError as error:
            raise SettingError(f"{name}.{error.name}", error.problem) from None
    made = dataclasses.replace(settings, **changes)
    vars(made).update(_given=settings._given, _derived=settings._derived)
    return made


@cache
def _field_types(cls: type) -> dict[str, Any]:
    hints = get_type_hints(cls)
    return {field.name: hints[field.name] for field in dataclasses.fields(cls)}


field_types: Callable[[type], dict[str, Any]] = _field_types


def _is_section(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Settings)


def setting_names(cls: type[Settings]) -> list[str]:
    """The dotted name of each setting, those of the sections included."""
    names = []
    for name, kind in field_types(cls).items():
        names += [f"{name}.{inner}" for inner in setting_names(kind)] if _is_section(kind) else [name]
    return names


def _unknown_keys(cls: type[Settings], values: Mapping[str, Any]) -> Iterator[str]:
    kinds = field_types(cls)
    for key, value in merge({}, values, kinds).items():
        if key not in kinds:
            yield str(key) or "''"
        elif _is_section(kinds[key]) and isinstance(value, Mapping):
            yield from (f"{key}.{inner}" for inner in _unknown_keys(kinds[key], value))


def not_a_setting(name: str, known: Collection[str]) -> SettingError:
    return SettingError(name, f"is not a setting. {key_hint(name, known)}")


def not_a_section(name: str, known: Collection[str]) -> SettingError:
    return SettingError(name, f"must be a section of settings. {trainer_hint(name, known)}".strip())


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def merge(base: Mapping[str, Any], update: Mapping[str, Any], sections: Container[str] = ()) -> dict[str, Any]:
    """`update` laid over `base`, map by map. A key such as `optim.lr` reaches into one of `sections`."""
    merged = dict(base)
    for key, value in update.items():
        if isinstance(key, str) and "." in key and key.split(".")[0] in sections:
            key, *inner = key.split(".")
            for part in reversed(inner):
                value = {part: value}
        both_maps = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
        merged[key] = merge(merged[key], value) if both_maps else value
    return merged


_WORDS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_KINDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a map", list: "a list"}


def convert(value: Any, kind: Any) -> Any:
    """`value` as the declared `kind`. Text counts where it spells a value of that kind, as flags do."""
    options = alternatives(kind)
    if NoneType in options and (value is None or (isinstance(value, str) and value.lower() in ("null", "none"))):
        return None
    options = tuple(option for option in options if option is not NoneType)
    for option in options:
        try:
            return _convert(value, option)
        except SettingError:
            raise
        except BadYaml as error:
            raise SettingError("", error.problem) from None
        except (TypeError, ValueError, KeyError, OverflowError):
            continue
    if get_origin(options[0]) is Literal:
        raise SettingError("", f"cannot be {value!r}. {suggest(str(value), get_args(options[0]))}")
    wanted = " or ".join(map(_in_words, options))
    shown = f", not {value!r}" if (get_origin(options[0]) or options[0]) in _KINDS else ""  # It may be a secret.
    raise SettingError("", f"must be {wanted}{shown}.")


def _in_words(kind: Any) -> str:
    if get_origin(kind) is Literal:
        return " or ".join(get_args(kind))
    return _KINDS.get(get_origin(kind) or kind, "a section of settings")


def _convert(value: Any, kind: Any) -> Any:
    """Raises a TypeError, a ValueError or a KeyError where the value is not of that kind."""
    origin = get_origin(kind) or kind
    if kind is Any:
        return untyped(value)
    if origin is Literal:
        return {option.lower(): option for option in get_args(kind)}[str(value).lower()]
    if kind is bool:
        return _WORDS[str(value).lower()]
    if isinstance(value, bool):
        raise TypeError
    if kind in (int, float):
        return _number(value, kind)
    if kind is str and isinstance(value, str | int | os.PathLike):
        return str(value)
    if origin is list and isinstance(value, str | list | tuple):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return [convert(item, get_args(kind)[0]) for item in items]
    if origin is dict and isinstance(value, Mapping):
        key_kind, value_kind = get_args(kind)
        converted = {convert(key, key_kind): convert(item, value_kind) for key, item in value.items()}
        if len(converted) < len(value):
            raise SettingError("", f"has one key twice, in two spellings, among {', '.join(map(str, value))}.")
        return converted
    if _is_section(kind) and isinstance(value, kind):
        return copied(value)
    if _is_section(kind) and isinstance(value, Mapping | None):
        return kind.from_dict(value or {})
    raise TypeError


def _number(value: Any, kind: type[int] | type[float]) -> int | float:
    """A whole number may be written as 1e3."""
    if kind is int and isinstance(value, int):
        return value
    if kind is int and isinstance(value, str):
        with suppress(ValueError):  # A long one would be rounded on its way through a float.
            return int(value, 0)
    number = float(value)
    if not math.isfinite(number) or (kind is int and not number.is_integer()):
        raise ValueError
    return kind(number)


def _check_range(value: Any, limits: Mapping[str, Any]) -> None:
    if not isinstance(value, int | float):
        return
    if limits.get("minimum") is not None and value < limits["minimum"]:
        raise SettingError("", f"must be at least {limits['minimum']}, not {value}.")
    if limits.get("maximum") is not None and value > limits["maximum"]:
        raise SettingError("", f"must be at most {limits['maximum']}, not {value}.")
    if limits.get("below") is not None and value >= limits["below"]:
        raise SettingError("", f"must be below {limits['below']}, not {value}.")


def plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, str) and is_url(value):
        return without_secrets(value)
    return value if isinstance(value, str | int | float | NoneType) else f"<{type(value).__name__}>"
