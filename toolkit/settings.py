"""The base of every config dataclass: one validator for Python, YAML and flags."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import yaml

from toolkit.errors import UsageError, suggest

CONFIG_FORMAT = 1
CONFIG_HEADER = "# toolkit config format"


class SettingError(UsageError):
    """A wrong setting. Each enclosing section puts its own name in front, which spells the flag."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)
        self.name, self.problem = name, problem

    def __str__(self) -> str:
        return f"--{self.name} {self.problem}"


def setting(
    default: Any,
    *,
    minimum: float | None = None,
    maximum: float | None = None,
    below: float | None = None,
    neutral: bool = False,
    secret: bool = False,
) -> Any:
    """A field of a config, with an optional range. A class as the default stands for a new instance of it.

    A neutral one (length, interval, layout) does not make a run another experiment. A secret is written nowhere.
    """
    metadata = {"minimum": minimum, "maximum": maximum, "below": below, "neutral": neutral, "secret": secret}
    if isinstance(default, type):
        return dataclasses.field(default_factory=default, metadata=metadata)
    return dataclasses.field(default=default, metadata=metadata, repr=not secret)


@dataclasses.dataclass
class Settings:
    """A dataclass whose values are converted to their declared types and checked when it is made."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            try:
                value = convert(getattr(self, field.name), field_types(type(self))[field.name])
                _check_range(value, field.metadata)
            except SettingError as error:
                problem = "is not valid." if field.metadata.get("secret") else error.problem
                raise SettingError(f"{field.name}.{error.name}".rstrip("."), problem) from None
            setattr(self, field.name, value)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build from nested dictionaries. An unknown key is an error."""
        names = [field.name for field in dataclasses.fields(cls)]
        values = merge({}, values, names)
        for key in values:
            if key not in names:
                raise SettingError(str(key), f"is not a setting. {suggest(str(key), names)}")
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """Nested dictionaries of plain values, as in config.yaml."""
        return {field.name: _plain(getattr(self, field.name)) for field in self._open_fields()}

    def _need(self, met: bool, what: str, *names: str) -> None:
        """Refuse settings that were changed from their defaults and would have no effect."""
        for field in dataclasses.fields(self) if not met else ():
            if field.name in names and getattr(self, field.name) not in (field.default, []):
                raise SettingError(field.name, f"has no effect without {what}. Add that, or drop this.")

    def _open_fields(self) -> list[dataclasses.Field[Any]]:
        return [field for field in dataclasses.fields(self) if not field.metadata.get("secret")]

    def leaves(self, prefix: str = "", neutral: bool = False) -> Iterator[tuple[str, Any, bool]]:
        """Each setting as (dotted name, plain value, whether it is neutral)."""
        for field in self._open_fields():
            value, aside = getattr(self, field.name), neutral or field.metadata.get("neutral", False)
            if isinstance(value, Settings):
                yield from value.leaves(f"{prefix}{field.name}.", aside)
            else:
                yield prefix + field.name, _plain(value), aside


field_types: Callable[[Any], dict[str, Any]] = cache(get_type_hints)


def alternatives(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def merge(base: Mapping[str, Any], update: Mapping[str, Any], sections: Any = ()) -> dict[str, Any]:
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


class _Loader(yaml.SafeLoader):
    """PyYAML reads `1e-3` as text, which is how everyone writes a learning rate."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"^[-+]?[\d.]*\d[eE][-+]?\d+$"), "-+.0123456789")


def parse_yaml(text: str | bytes) -> Any:
    return yaml.load(text, _Loader)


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
        except (TypeError, ValueError, KeyError, OverflowError):
            continue
    if get_origin(options[0]) is Literal:
        raise SettingError("", f"cannot be {value!r}. {suggest(str(value), get_args(options[0]))}")
    wanted = " or ".join(_KINDS.get(get_origin(option) or option, "a section of settings") for option in options)
    shown = f", not {value!r}" if (get_origin(options[0]) or options[0]) in _KINDS else ""  # It may be a secret.
    raise SettingError("", f"must be {wanted}{shown}.")


def _convert(value: Any, kind: Any) -> Any:
    origin = get_origin(kind) or kind
    if kind is Any:
        return value
    if origin is Literal:
        return {option.lower(): option for option in get_args(kind)}[str(value).lower()]
    if kind is bool:
        return _WORDS[str(value).lower()]
    if kind in (int, float) and not isinstance(value, bool):
        if kind is int and isinstance(value, int):
            return value
        number = float(value)
        if math.isfinite(number) and (kind is float or number.is_integer()):
            return kind(number)
    elif kind is str and isinstance(value, str | int | os.PathLike) and not isinstance(value, bool):
        return str(value)
    elif origin is list and isinstance(value, str | list | tuple):
        items = [item.strip() for item in value.split(",")] if isinstance(value, str) else value
        return [convert(item, get_args(kind)[0]) for item in items]
    elif origin is dict and isinstance(value, Mapping):
        key_kind, value_kind = get_args(kind)
        return {convert(key, key_kind): convert(item, value_kind) for key, item in value.items()}
    elif isinstance(kind, type) and issubclass(kind, Settings):
        if isinstance(value, kind):
            return dataclasses.replace(value)
        if value is None or isinstance(value, Mapping):
            return kind.from_dict(value or {})
    raise TypeError


def _check_range(value: Any, limits: Mapping[str, Any]) -> None:
    if not isinstance(value, int | float):
        return
    if limits.get("minimum") is not None and value < limits["minimum"]:
        raise SettingError("", f"must be at least {limits['minimum']}, not {value}.")
    if limits.get("maximum") is not None and value > limits["maximum"]:
        raise SettingError("", f"must be at most {limits['maximum']}, not {value}.")
    if limits.get("below") is not None and value >= limits["below"]:
        raise SettingError("", f"must be below {limits['below']}, not {value}.")


def _plain(value: Any) -> Any:
    if isinstance(value, Settings):
        return value.to_dict()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, str | int | float | NoneType) else f"<{type(value).__name__}>"
