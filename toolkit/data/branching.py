"""Which of a branch's sources its first run had too. Those go on from where they stood."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.console import log, plural
from toolkit.data.config import DataConfig, SourceConfig
from toolkit.data.readers.sources import Source
from toolkit.errors import UsageError
from toolkit.loader.data import Earlier
from toolkit.urls import without_secrets

RESTART = "start all sources from their beginnings with --checkpoint.restart_data"


class SourceName(NamedTuple):
    """What the user gave for a source. Unlike the source itself, it is light enough to send to a loader worker."""

    name: str
    label: str
    flag: str
    part: tuple[str | None, str]
    """Its config and split."""
    places: list[Path]

    @classmethod
    def of(cls, source: Source) -> "SourceName":
        return cls(source.name, source.label, source.flag, _part(source.config), _places(source.config))

    def contains(self, other: SourceConfig) -> bool:
        inner = _places(other)
        is_inside = all(any(each.is_relative_to(place) for place in self.places) for each in inner)
        return self.part == _part(other) and bool(inner) and is_inside


def staying_sources(sources: Sequence[SourceName], identities: Sequence[Any], earlier: Earlier) -> dict[int, int]:
    """For the number of each source that stays, the number that it had. It is known by its rows, and not its name."""
    free = dict(enumerate(earlier.identity["sources"]))
    staying = {}
    for number, identity in enumerate(identities):
        if (before := next((key for key, each in free.items() if each == identity), None)) is not None:
            staying[number] = before
            del free[before]
    left_out = [config for number, config in enumerate(_configs(earlier)) if number in free]
    for number, source in enumerate(sources):
        if number not in staying and any(map(source.contains, left_out)):
            raise UsageError(
                f"{source.flag} has files that the run was reading, but no longer gives the same rows, so it would "
                "repeat some. Give those files as they were, with the same holdout and reading settings, and anything "
                f"new as a named source of its own; or {RESTART}."
            )
    return staying


def say_sources(sources: Sequence[SourceName], staying: dict[int, int], earlier: Earlier) -> None:
    texts = [
        f"{source.name} ({source.label}) {'goes on where it stood' if number in staying else 'is new'}"
        for number, source in enumerate(sources)
    ]
    if left_out := len(earlier.identity["sources"]) - len(staying):
        texts.append(f"left out: {plural(left_out, 'earlier source')}")
    log.info("The data changes: %s.", "; ".join(texts))


def _configs(earlier: Earlier) -> list[SourceConfig]:
    """Empty where a program kept its data's settings outside the run's."""
    settings: dict[str, Any] = {name: earlier.settings.get(f"data.{name}") for name in ("train", "config", "split")}
    return list(DataConfig(**settings).sources("train").values())


def _part(config: SourceConfig) -> tuple[str | None, str]:
    return config.config, config.split or "train"


def _places(config: SourceConfig) -> list[Path]:
    """A URL or a name on the Hub is compared as if it were a path."""
    paths = config.path if isinstance(config.path, list | tuple) else [config.path]
    return [Path(without_secrets(str(path))).expanduser().absolute() for path in paths if isinstance(path, str | Path)]
