"""Find a class by name or import path, and check arguments against its signature."""

import inspect
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from toolkit.errors import UsageError, suggest
from toolkit.settings import SettingError, convert


def find(flag: str, name: str, known: Mapping[str, Any]) -> Any:
    """The entry of `known` with this name in any letter case, or the object at an import path."""
    for option, found in known.items():
        if option.lower() == name.lower():
            return found
    if "." not in name and ":" not in name:
        raise UsageError(f"{flag} {name} is unknown. {suggest(name, known)} An import path works too.")
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"{flag} {name} cannot be imported: {error}. Check the path.") from None


def subclasses(module: ModuleType, base: type) -> dict[str, Any]:
    members = inspect.getmembers(module, lambda item: isinstance(item, type) and issubclass(item, base))
    return {name: member for name, member in members if member is not base and not name.startswith("_")}


def takes(factory: Callable[..., object], name: object) -> bool:
    parameters = inspect.signature(factory).parameters
    return name in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def typed_arguments(section: str, factory: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Text becomes the switch or the number that the signature asks for. Left as text, "no" would count as true."""
    parameters, typed = inspect.signature(factory).parameters, dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, str) and name in parameters and "str" not in str(parameters[name].annotation):
            default = parameters[name].default
            is_switch = isinstance(default, bool) or (default is None and value.lower() in ("yes", "no", "on", "off"))
            if is_switch or isinstance(default, int | float):
                try:
                    typed[name] = convert(value, bool if is_switch else type(default) | float)
                except SettingError as error:
                    raise SettingError(f"{section}.args.{name}", error.problem) from None
    return typed


def check_arguments(section: str, factory: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    """Refuse a missing or unknown argument. The factory's first parameter is ours to fill."""
    parameters = list(inspect.signature(factory).parameters.values())[1:]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in arguments:
        if name not in named and not takes_any:
            raise UsageError(
                f"--{section}.args.{name}: {factory.__name__} has no such argument. {suggest(name, named)}"
            )
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise UsageError(f"{factory.__name__} needs the argument {name}. Give it with --{section}.args.{name}.")


def construct(section: str, factory: Callable[..., Any], first: Any, arguments: Mapping[str, Any]) -> Any:
    arguments = typed_arguments(section, factory, arguments)
    try:
        return factory(first, **arguments)
    except (TypeError, ValueError, IndexError) as error:
        raise UsageError(f"{factory.__name__} refuses its settings: {error}. Check the --{section} flags.") from None
