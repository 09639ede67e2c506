"""The settings in which runs differ. Nothing here imports torch."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import Any

from toolkit.console import warn_once
from toolkit.experiment.code import meaning_of
from toolkit.experiment.folder import RunFolder
from toolkit.files import fingerprint
from toolkit.settings import plain
from toolkit.urls import HIDDEN, without_secrets
from toolkit.yaml_text import parse_yaml, untyped

# They say where a run's output goes, or where one launch ends.
_UNTELLING = {"output_dir", "log.name", "checkpoint.upload", "stop_after", "time_limit", "checkpoint.restart_data"}
_ORIGIN = ("checkpoint.resume", "checkpoint.weights_only")  # Only a run's first launch uses these.
# For a recipe's own setting that was not declared secret, or a key of a map.
_SECRET = re.compile(r"(hf|hub|api|auth|access)_?(token|key)|secret|password|credential|(^|\.)token$", re.IGNORECASE)


@dataclass
class _Settings:
    values: dict[str, list[Any]] = field(default_factory=dict)
    """By dotted name, those that a setting has had in the launches that count."""
    given: set[str] = field(default_factory=set)


def stored_config(folder: RunFolder) -> dict[str, Any] | None:
    """What its config.yaml holds. Where that is lost, the record has the same."""
    try:
        config = untyped(parse_yaml(folder.config.read_bytes(), written=True))
    except (OSError, ValueError):
        config = None
    if isinstance(config, dict) and all(isinstance(config.get(name), dict) for name in ("log", "checkpoint")):
        return plain(config)
    if folder.config.exists():
        warn_once(f"{folder.config} is damaged, and is ignored.")
    record = folder.read("record")
    return _nested(record["launches"][-1]["settings"]) if record else None


def _nested(settings: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for name, value in settings.items():
        *sections, last = name.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[last] = value
    return nested


def _dotted(config: Mapping[str, Any]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for key, value in config.items():
        settings |= {f"{key}.{name}": item for name, item in value.items()} if isinstance(value, dict) else {key: value}
    return json.loads(json.dumps(settings))  # As a record has them.


def _settings_of(folder: RunFolder) -> _Settings:
    record = folder.read("record")
    if not record:
        return _Settings({name: [value] for name, value in _dotted(stored_config(folder) or {}).items()})
    launches, found = record["launches"], _Settings()
    # A launch whose successor began no later has left no step behind.
    lasting = [each for each, following in pairwise(launches) if following["step"] > each["step"]] + launches[-1:]
    for launch in lasting:
        for name, value in launch["settings"].items():
            found.values.setdefault(name, []).append(value)
        if code := launch.get("code"):
            found.values.setdefault("recipe", []).append(f"{', '.join(code)} ({fingerprint(meaning_of(code))[:6]})")
        if launch.get("asked") is not None:
            found.given.update(name for name, value in launch["given"].items() if value not in (None, False))
    found.values |= {name: [launches[0]["settings"].get(name)] for name in _ORIGIN}
    return found


def differences(folders: Sequence[RunFolder]) -> dict[str, list[Any]]:
    """For each setting that differs, a value for each run: a number, a text, or None where it is unset.

    A setting that changed during a run has a text of its values in turn. One that a run did not record counts as equal,
    unless another run was given it.
    """
    runs = [_settings_of(folder) for folder in folders]
    found: dict[str, list[Any]] = {}
    for name in dict.fromkeys(name for run in runs for name in run.values if name not in _UNTELLING):
        histories = [run.values.get(name, [None]) for run in runs]
        recorded = [run.values[name] for run in runs if name in run.values]
        if _differ(histories if any(name in run.given for run in runs) else recorded):
            found |= _by_key(name, histories)
    return found


def _differ(histories: list[list[Any]]) -> bool:
    values = [value for history in histories for value in history]
    return any(value != values[0] for value in values)


def _by_key(name: str, histories: list[list[Any]]) -> Iterator[tuple[str, list[Any]]]:
    """Of maps, only the keys that differ are shown."""
    values = [value for history in histories for value in history if value is not None]
    keys = dict.fromkeys(key for value in values if isinstance(value, dict) for key in value)
    if not (keys and all(isinstance(value, dict) for value in values)):
        yield name, [_in_turn(name, history) for history in histories]
        return
    for key in keys:
        inner = [[(value or {}).get(key) for value in history] for history in histories]
        if _differ(inner):
            yield from _by_key(f"{name}.{key}", inner)


def _in_turn(name: str, history: list[Any]) -> Any:
    values = [_shown(name, value) for value, _ in groupby(history)]
    return values[0] if len(values) == 1 else " -> ".join("unset" if each is None else str(each) for each in values)


def _shown(name: str, value: Any) -> Any:
    value = _without_secrets(name, value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, bool | list | dict) else value


def _without_secrets(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_secrets(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_secrets(name, item) for item in value]
    if isinstance(value, str):
        return HIDDEN if _SECRET.search(name) else without_secrets(value)
    return value
